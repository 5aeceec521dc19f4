# @package _global_
defaults:
  - override /activation: stochastic
  - override /uncertainty: explicit

uncertainty:
  samples: 30
