# The paper's recipe on CIFAR-10, with CIFAR-100 as outliers. Needs GPUs.
name: cifar10
data:
  in_distribution: cifar10
  outliers: cifar100
  test_ood: [cifar100, svhn, lsun-resize]
  corruptions: cifar10-c
model: {name: wrn-28-10, dropout: 0.25}
training: {epochs: 300, batch_size: 128, lr: 0.05}
search: {trials: 25}
detectors: all
objectives:
  cross_entropy: {}
  ce_l1: {}
  contreg: {}
  contrank: {}
