defaults:
  - override /model@_global_.model: transfer

_target_: surefoot.data.cifar10.CIFAR10
name: cifar10
kind: images
task: classification
validation: 0.06
calibration: 0.04
keep: 1.0
split_seed: 0
