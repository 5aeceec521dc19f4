# @package _global_
# A deep ensemble of five networks, without noise or early exit (Lakshminarayanan et al. 2017).
defaults:
  - override /activation: relu
  - override /ensemble: average

ensemble:
  members: 5
  early_exit: false
