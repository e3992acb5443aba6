# The paper's Table 1: three Gaussians, tested against four others. No download.
name: gaussians
data:
  in_distribution: gaussians
  # Tuning sees held-out uniform points only, never the four test Gaussians.
  outliers: gaussians-uniform
  test_ood: [gaussians-ood]
model: {name: mlp-128, dropout: 0.1}
training: {epochs: 60, batch_size: 128, lr: 0.05, precision: fp32}
search: {trials: 12}
objectives:
  cross_entropy: {}
  contreg: {}
  contrank: {}
