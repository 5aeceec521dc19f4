# @package model
defaults:
  - mnist_mlp@_global_.model
