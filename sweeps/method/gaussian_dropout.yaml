# @package _global_
defaults:
  - override /regularizer: gaussian_dropout
