# Selects the L1 strength for Figure 2 of Whitehead (2021), on validation rows.
#   python run.py -cd sweeps -cn stochastic_cifar10_l1_search
defaults:
  - config
  - _self_
  - override experiment: stochastic_cifar10

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      dataset.validation: 0.1
      trainer.watch_test: false
      +method: l1
      regularizer.l1.strength: 1e-5,3e-5,1e-4,5e-4,1e-3
