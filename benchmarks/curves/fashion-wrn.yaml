name: fashion-wrn
data:
  in_distribution:
    source: fashion-mnist.npz
    classes: ['0', '1', '2', '3', '5', '8']
  outliers:
    source: fashion-mnist.npz
    classes: ['4', '6', '7', '9']
  validation_fraction: 0.05
  image_size: 8
model: {name: wrn-10-1, dropout: 0}
training: {batch_size: 32, lr: 0.05, precision: fp32}
