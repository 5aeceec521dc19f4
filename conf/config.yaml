# Later entries override earlier ones: a model can select the activation, a data set can select the
# model, and an experiment can override anything.
defaults:
  - _self_
  - activation: auto
  - model: mlp
  - head: null
  - uncertainty: linear
  - ood: paths
  - shift: none
  - analysis: paths
  - trainer: default
  - callbacks: none
  - logger: csv
  - dataset: digits
  - optional tuned: ${dataset}_${model}
  - regularizer: none
  - ensemble: none
  - experiment: null
  - hydra_settings

seed: 0
data_dir: ${oc.env:SUREFOOT_DATA,${user_cache:}}
run_dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${unique:}

risk: 0.05 # Maximum error rate of accepted rows (selective risk), at 95% confidence.
coverage: 0.9 # Target coverage of prediction intervals and class-conditional prediction sets.
min_confidence: 0.7 # Classification: always abstain below this confidence.
max_width: null # Regression: abstain if the prediction interval is wider, in the target's units.
costs: null # Misclassification cost by true class, as in 'costs={fraud:10}'. Others cost 1.

objective: null # Validation metric that selects a sweep's best config. null: accuracy or rmse.
metric: null # Metric of a sweep's significance tests, such as nll or ood/auroc. null: objective.

regularizer: {}
callbacks: {}
