# @package _global_
# Whitehead (2021), section 3.2. Unlike in the paper, inputs get the backbone's ImageNet normalization.
defaults:
  - override /dataset: cifar10
  - override /analysis: none

dataset:
  validation: 0.0
  calibration: 0.0
model:
  backbone:
    name: vgg19.tv_in1k
    image_size: 32
    features: last_map
  hidden: [256, 256, 256]
  scaling: none
  input_noise: true
  recipe:
    epochs: 100
    batch_size: 1000
    optimizer: adam
    learning_rate: 5e-3
    weight_decay: 0.0
    schedule: constant
    checkpoint: last
trainer:
  watch_test: true
