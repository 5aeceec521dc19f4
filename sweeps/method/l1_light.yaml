# @package _global_
defaults:
  - override /activation: relu
  - override /regularizer: l1
