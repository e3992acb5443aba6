# The paper's recipe on SVHN, with CIFAR-10 as outliers. Needs GPUs.
name: svhn
data:
  in_distribution: svhn
  outliers: cifar10
  test_ood: [cifar100, cifar10, lsun-resize]
model: {name: wrn-28-10, dropout: 0.25}
# The paper mirrors every set; a mirrored digit is not that digit, so this study does not.
training: {epochs: 300, batch_size: 128, lr: 0.05, mirror: false}
search: {trials: 25}
detectors: all
objectives:
  cross_entropy: {}
  ce_l1: {}
  contreg: {}
  contrank: {}
