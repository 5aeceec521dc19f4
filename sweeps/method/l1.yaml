# @package _global_
defaults:
  - override /activation: relu
  - override /regularizer: l1

regularizer:
  l1:
    layers: hidden
    strength: 5e-4
