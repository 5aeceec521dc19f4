# Compares five out-of-distribution scores, which share one trained network per seed.
#   python run.py -cd sweeps -cn ood dataset=mnist
#   python run.py -cd sweeps -cn ood dataset=mnist shift=foreign shift.dataset=cifar10
defaults:
  - config
  - override shift: corruptions
  - _self_

metric: ood/auroc

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      ood: paths,mahalanobis,knn,energy,softmax
