defaults:
  - override /model@_global_.model: tabular

_target_: surefoot.data.bundled.Boston
name: boston
kind: table
task: regression
validation: 0.0
calibration: 0.0
folds: 5 # Too few rows for held-out splits: validate and calibrate on out-of-fold predictions.
test: 0.2
keep: 1.0
split_seed: 0
