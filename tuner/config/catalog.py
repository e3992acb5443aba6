"""The names that a study file can use for data sets, scores and detectors."""

DATASETS = {
    "cifar10": "CIFAR-10 (Krizhevsky, 2009)",
    "cifar100": "CIFAR-100 (Krizhevsky, 2009)",
    "svhn": "Street View House Numbers (Netzer et al., 2011)",
    "fashion-mnist": "Fashion-MNIST (Xiao et al., 2017)",
    "mnist": "MNIST (LeCun et al., 1998)",
    "lsun-crop": "LSUN scenes, cropped by Liang et al. (2018); no labels",
    "lsun-resize": "LSUN scenes, resized by Liang et al. (2018); no labels",
    "openood-cifar10": "OpenOOD's CIFAR-10 benchmark: its ID set, validation OOD or six test sets",
    "openood-cifar100": "OpenOOD's CIFAR-100 benchmark, likewise",
    "openood-cifar10-outliers": "OpenOOD's training outliers for CIFAR-10: Tiny-ImageNet-597",
    "openood-cifar100-outliers": "The same, from OpenOOD's list for CIFAR-100",
    "digits": "scikit-learn's 8×8 digits (Alpaydin and Kaynak, 1998); no download",
    "gaussians": "three Gaussians in the plane; generated",
    "gaussians-ood": "four other Gaussians; generated",
    "gaussians-uniform": "uniform points around the three Gaussians; generated",
}
DEFAULT_WEIGHT_DECAY = 5e-4
# The MLflow params that describe a run's recipe. No objective's parameter may have these names.
RECIPE_PARAMS = ("model", "epochs", "batch_size", "seed")
CORRUPTION_SETS = ("cifar10-c", "cifar100-c", "generated")

EMBEDDING_SUFFIXES = (".npy", ".txt", ".vec")
# The scores of every objective.
SCORES = ("confidence", "entropy", "mutual_information", "energy")
DETECTORS = {
    "odin": "ODIN",
    "mahalanobis": "Mahalanobis",
    "dose": "DoSE",
    "knn": "KNN",
    "vim": "ViM",
    "react": "ReAct",
    "ash": "ASH",
    "rmds": "RMDS",
    "mahalanobis_l2": "Mahalanobis (L2)",
    "scale": "SCALE",
    "fdbd": "fDBD",
    "nnguide": "NNGuide",
}
