# Every objective and detector on CIFAR-10, on equal terms. Needs GPUs, and the extra [embeddings].
name: cifar10-comparison
data:
  in_distribution: cifar10
  outliers: cifar100
  test_ood: [cifar100, svhn, lsun-resize]
  label_embeddings:
    - sentence-transformers/all-MiniLM-L6-v2
    - sentence-transformers/all-mpnet-base-v2
    - intfloat/e5-small-v2
    - google-bert/bert-base-uncased
    - FacebookAI/roberta-base
model: {name: wrn-28-10, dropout: 0.25}
training: {epochs: 300, batch_size: 128, lr: 0.05}
search: {trials: 25}
detectors: all
objectives:
  [cross_entropy, ce_l1, contreg, contrank, outlier_exposure, energy, dpn, swag, jem, msrep, csi,
   logitnorm, mixoe, dal]
