"""Trains and calibrates a predictor in memory. Start reading at `pipeline`.

A member is one network of an ensemble, and a stage is a group of members with one architecture;
most models have one stage. A fit is one call of `Trainer.fit`. The steps, in order:

1. `config_resolution` fills in the settings that depend on the data.
2. `ensembles` decides which stages to train, and on which folds.
3. `stage_trainer` trains each stage, or reads it from a `store`:
    - `factories` builds the networks and the head; `user_models` wraps a user's own model.
    - `stack_fit` assembles the LightningModule and its `callbacks`.
    - `trainer` runs Lightning's Trainer, as configured by `devices`, `precision` and `distributed`.
    - `posthoc_methods` fits each member's uncertainty estimator and out-of-distribution score.
4. `held_out` predicts the validation and calibration rows, on which `pipeline` calibrates.
5. `reference_statistics` summarizes the data for drift tests and explanations.

The LightningModules are `module` (the base class) and its subclasses in `networks`, `tabular` and
`finetune`. They use `optimization`. `context` is the caller's interface for storage and logging,
`process_state` isolates a fit from the calling program, and `lightning_internals` contains every
use of Lightning's private API.

`posthoc_calibration` is a separate entry point: it calibrates a model that was trained elsewhere.
"""
