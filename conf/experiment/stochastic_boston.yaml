# @package _global_
# Whitehead (2021), section 3.3, on the author's split. Add dataset.folds=5 for conformal intervals.
defaults:
  - override /dataset: boston
  - override /model: mlp
  - override /analysis: none

dataset:
  folds: 0
  test: 0.2
  split_seed: 5
model:
  hidden: [800, 800]
  scaling: standard
  input_noise: false
  recipe:
    epochs: 100
    min_steps: 0
    batch_size: 16
    optimizer: adam
    learning_rate: 1e-3
    weight_decay: 0.0
    schedule: constant
    checkpoint: last
