# @package _global_
defaults:
  - override /regularizer: dropout
  - override /uncertainty: explicit

uncertainty:
  samples: 30
