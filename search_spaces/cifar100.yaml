# The paper's recipe on CIFAR-100, with SVHN as outliers. Needs GPUs.
name: cifar100
data:
  in_distribution: cifar100
  outliers: svhn
  test_ood: [cifar10, svhn, lsun-resize]
  corruptions: cifar100-c
model: {name: wrn-28-10, dropout: 0.25}
training: {epochs: 300, batch_size: 128, lr: 0.05}
search: {trials: 25}
detectors: all
objectives:
  cross_entropy: {}
  ce_l1: {}
  contreg: {}
  contrank: {}
