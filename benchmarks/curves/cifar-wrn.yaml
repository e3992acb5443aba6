name: cifar-wrn
data: {in_distribution: ./cifar10, outliers: ./cifar100, validation_fraction: 0.04, image_size: 8}
model: {name: wrn-10-1, dropout: 0}
training: {batch_size: 32, lr: 0.05, precision: fp32}
