# @package _global_
defaults:
  - override /activation: stochastic
  - override /uncertainty: laplace
