# Figure 4 of Whitehead (2021), with two variance-matched controls.
#   python run.py -cd sweeps -cn stochastic_boston
defaults:
  - config
  - _self_
  - override experiment: stochastic_boston

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +method: none,dropout,stochastic,matched_dropout,matched_gaussian
      seed: 0,1,2,3,4
