# Compares six uncertainty estimators on clean and corrupted test rows. The first four share a network.
#   python run.py -cd sweeps -cn uncertainty dataset=mnist
defaults:
  - config
  - override shift: corruptions
  - _self_

objective: nll

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      +spread: linear,explicit,laplace,swag,mc_dropout,deep_ensemble
