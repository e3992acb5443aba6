data:
  in_distribution: ./cifar10
  outliers: ./cifar100
  test_ood: [./cifar100, fashion-mnist]
model: {name: wrn-16-1, dropout: 0}
training:
  epochs: 20
  lr: 0.1
  warm_start: {epochs: 8, fraction: 0.375, lr: 0.03}
search: {trials: 12}
objectives: [contreg, contrank]
