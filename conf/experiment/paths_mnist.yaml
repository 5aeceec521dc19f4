# @package _global_
# Tao (2019), Figures 1 and 2. The widths, rates and epoch count are not specified in the paper.
defaults:
  - override /dataset: mnist
  - override /regularizer: dropout
  - override /activation: sigmoid

dataset:
  validation: 0.15
model:
  hidden: [256, 256, 256, 256]
  scaling: unit
  recipe:
    epochs: 30
    batch_size: 128
    optimizer: adam
    learning_rate: 1e-3
    weight_decay: 0.0
    label_smoothing: 0.0
    schedule: constant
    checkpoint: error
regularizer:
  dropout:
    keep_prob: 0.8
    input_keep_prob: 0.8
