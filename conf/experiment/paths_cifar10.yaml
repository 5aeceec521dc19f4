# @package _global_
# Tao (2019), section 4: ten first-stage InceptionResNetV2 members and ten second-stage VGG members.
# Each fold has 10,000 of the 50,000 rows. There is no calibration split, and so no guarantee.
defaults:
  - override /dataset: cifar10
  - override /activation: relu
  - override /ensemble: cascade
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
