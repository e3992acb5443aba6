# A frozen DINOv2-small on CIFAR-10, with CIFAR-100 as outliers. Runs on a CPU.
# The backbone is pretrained on 142 million images, so its results do not compare with the paper's.
name: cifar10-frozen
data:
  in_distribution: cifar10
  outliers: cifar100
  test_ood: [cifar100, svhn, lsun-resize]
  image_size: 112
model: {name: timm/vit_small_patch14_dinov2.lvd142m, pretrained: true, freeze: true}
search: {trials: 16}
objectives:
  cross_entropy: {}
  contrank: {}
