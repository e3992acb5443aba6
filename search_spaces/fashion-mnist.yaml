# The paper's recipe on Fashion-MNIST, with CIFAR-10 as outliers. Needs GPUs.
name: fashion-mnist
data:
  in_distribution: fashion-mnist
  outliers: cifar10
  test_ood: [cifar100, cifar10, lsun-resize]
model: {name: wrn-28-10, dropout: 0.25}
training: {epochs: 300, batch_size: 128, lr: 0.05}
search: {trials: 25}
detectors: all
objectives:
  cross_entropy: {}
  ce_l1: {}
  contreg: {}
  contrank: {}
