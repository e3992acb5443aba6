"""Training as PyTorch's tutorials write it: a DataLoader, per-image transforms, stock layers.

The network's shape, the losses and the data are ood-tuner's, so only the implementation differs.
"""

import itertools

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import objectives
from tuner.config.recipe import Recipe
from tuner.data.arrays import TrainingData
from tuner.device import Device
from tuner.models import registry
from tuner.models.dropout import ReluDropout


class ImageDataset(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, images: np.ndarray, labels: np.ndarray | None, operations: list[object]
    ) -> None:
        self.images = images[..., 0] if images.shape[3] == 1 else images
        self.labels, self.transform = labels, transforms.Compose(operations)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        label = 0 if self.labels is None else int(self.labels[index])
        return self.transform(Image.fromarray(self.images[index])), label


class PlainLoop:
    """`expert` adds channels-last, and bf16 where it is native. `workers` are the DataLoader's."""

    def __init__(
        self, recipe: Recipe, data: TrainingData, expert: bool = False, workers: int = 0
    ) -> None:
        self.recipe, self.data = recipe, data
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.benchmark = True
        self.memory_format = torch.channels_last if expert else torch.contiguous_format
        self.objective = objectives.get_builtin_objectives()[recipe.objective](recipe.parameters)
        torch.manual_seed(recipe.seed)
        self.network = registry.build_network(recipe.model, data.spec)
        for name, module in list(self.network.named_modules()):
            if isinstance(module, ReluDropout):
                stock_layers = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(module.rate))
                self.network.set_submodule(name, stock_layers)
        has_bf16 = Device.select().dtype == torch.bfloat16
        self.network.precision = torch.bfloat16 if expert and has_bf16 else torch.float32
        self.network.to(self.device).to(memory_format=self.memory_format)

        training, size = recipe.training, data.spec.shape[0]
        mean, std = np.divide(data.spec.mean, 255), np.divide(data.spec.std, 255)
        self.normalization = [transforms.ToTensor(), transforms.Normalize(mean, std)]
        augmentation = [transforms.RandomCrop(size, size // 8), transforms.RandomHorizontalFlip()]
        self.id_loader, self.outlier_loader = (
            DataLoader(
                ImageDataset(images, labels, augmentation + self.normalization),
                training.batch_size,
                shuffle=True,
                drop_last=True,
                num_workers=workers,
                persistent_workers=workers > 0,
                pin_memory=self.device.type == "cuda",
            )
            for images, labels in ((data.inputs, data.labels), (data.outliers, None))
        )
        self.optimizer = torch.optim.SGD(
            self.network.parameters(),
            training.lr,
            training.momentum,
            weight_decay=recipe.parameters["weight_decay"],
        )
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            self.optimizer, training.epochs * len(self.id_loader)
        )

    def train_epoch(self) -> float:
        self.network.train()
        total_loss = 0.0
        outlier_batches = itertools.chain.from_iterable(itertools.repeat(self.outlier_loader))
        for images, labels in self.id_loader:
            outliers = next(outlier_batches)[0] if self.objective.uses_outliers else images[:0]
            batch = objectives.Batch(
                self._to_device(images), labels.to(self.device), self._to_device(outliers)
            )
            loss = self.objective.loss(self.network, batch)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.schedule.step()
            total_loss += loss.item()
        return total_loss / len(self.id_loader)

    @torch.no_grad()
    def evaluate(
        self, images: np.ndarray, labels: np.ndarray, ood: dict[str, np.ndarray]
    ) -> tuple[float, float]:
        """Accuracy, and the mean entropy AUROC."""
        self.network.eval()

        def predict(array: np.ndarray) -> Tensor:
            loader = DataLoader(
                ImageDataset(array, None, self.normalization), self.recipe.training.batch_size
            )
            return torch.cat([self.network(self._to_device(x)) for x, _ in loader]).softmax(1).cpu()

        id_probabilities, aurocs = predict(images), []
        for array in ood.values():
            probabilities = torch.cat([id_probabilities, predict(array)])
            entropy = torch.special.entr(probabilities).sum(1).nan_to_num()
            aurocs.append(roc_auc_score(np.arange(len(entropy)) >= len(id_probabilities), entropy))
        return float(np.mean(id_probabilities.argmax(1).numpy() == labels)), float(np.mean(aurocs))

    def _to_device(self, images: Tensor) -> Tensor:
        return images.to(self.device, memory_format=self.memory_format)
