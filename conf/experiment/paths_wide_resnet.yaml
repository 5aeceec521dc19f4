# @package _global_
# Tao (2019), Algorithm 3: two WRN-28-10 with AutoAugment, routed by the paths_cifar10 ensemble.
defaults:
  - override /dataset: cifar10
  - override /activation: relu
  - override /ensemble: large
  - override /model@ensemble.second_model: vgg

dataset:
  validation: 0.0
  calibration: 0.0
model:
  backbone:
    name: inception_resnet_v2.tf_in1k
    image_size: 299
ensemble:
  partition: both
  folds: 5
  second_model:
    recipe:
      epochs: 250
  large_model:
    depth: 28
    width: 10
    recipe:
      epochs: 200
      batch_size: 128
      optimizer: nesterov
      learning_rate: 0.1
      weight_decay: 5e-4
      schedule: cosine
      checkpoint: last
      augment: [crop, flip, autoaugment, cutout]
