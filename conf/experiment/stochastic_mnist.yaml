# @package _global_
# Whitehead (2021), section 3.1. It trains on all 60,000 rows, so there is no calibration or guarantee.
defaults:
  - override /dataset: mnist
  - override /analysis: none

dataset:
  validation: 0.0
  calibration: 0.0
model:
  hidden: [800, 800]
  scaling: unit
  input_noise: true
  recipe:
    epochs: 250
    batch_size: 100
    optimizer: sgd
    learning_rate: 0.1
    weight_decay: 0.0
    label_smoothing: 0.0
    schedule: constant
    checkpoint: last
trainer:
  watch_test: true
