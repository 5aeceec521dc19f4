defaults:
  - override /activation@_global_.activation: gelu # No noise: it does not lower the loss on tables.

_target_: surefoot.training.tabular.TabularModule
name: tabular
hidden: null # null: three layers of 64 units; 128 for more than 16 classes, 256 for more than 32.
folds: 8
scaling: null # null: none for a table, whose encoder scales each column, otherwise standard.
input_noise: false
recipe:
  epochs: 60 # The maximum; see patience.
  epoch_steps: auto # auto: the larger of 25 and twice the cube root of the row count.
  patience: 7
  min_steps: 0
  batch_size: auto # auto: from 32 to 512, depending on the row count.
  optimizer: adam
  learning_rate: 4e-3
  warm_up_steps: 30
  weight_decay: 0.05
  label_smoothing: 0.0
  schedule: constant
  checkpoint: loss
