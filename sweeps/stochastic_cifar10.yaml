# Figures 2 and 3 of Whitehead (2021), with two variance-matched controls.
#   python run.py -cd sweeps -cn stochastic_cifar10
defaults:
  - config
  - _self_
  - override experiment: stochastic_cifar10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +method: none,l1,dropout,stochastic,matched_dropout,matched_gaussian
      seed: 0,1,2
