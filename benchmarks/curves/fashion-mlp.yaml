name: fashion-mlp
data:
  in_distribution:
    source: fashion-mnist.npz
    classes: ['0', '1', '2', '3', '5', '8']
  outliers:
    source: fashion-mnist.npz
    classes: ['4', '6', '7', '9']
  validation_fraction: 0.05
  image_size: 14
model: {name: mlp-128, dropout: 0}
training: {batch_size: 32, lr: 0.02, crop: false, mirror: false, precision: fp32}
