# A custom LightningDataModule. Additional keys are passed to its constructor.
# These defaults also apply to any config file of this group that has no `name`.
_target_: ???
name: custom
kind: null
task: null # classification or regression. null infers it from the targets' dtype.

# The module's validation rows are divided between two splits, in this ratio.
validation: 0.1
calibration: 0.1
test: 0.2 # The fraction of its validation rows to test on, if it has no test rows.
keep: 1.0
split_seed: 0
