# @package _global_
defaults:
  - override /activation: relu
