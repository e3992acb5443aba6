# OpenOOD v1.5's CIFAR-100 protocol, with its ResNet-18. Needs GPUs, and the extra [openood].
name: openood-cifar100
data:
  in_distribution: openood-cifar100
  outliers: openood-cifar100-outliers
  validation_ood: openood-cifar100
  test_ood: openood-cifar100
  validation_fraction: 0.02
model: {name: resnet18-32x32, dropout: 0}
training: {epochs: 100, batch_size: 128, outlier_batch_size: 256, lr: 0.1}
search: {trials: 16}
detectors: all
objectives:
  cross_entropy: {weight_decay: 0.0005}
  logitnorm: {weight_decay: 0.0005}
  outlier_exposure: {weight_decay: 0.0005}
  mixoe: {weight_decay: 0.0005}
  dal: {weight_decay: 0.0005}
  contreg: {weight_decay: 0.0005}
  contrank: {weight_decay: 0.0005}
