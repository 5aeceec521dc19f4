defaults:
  - override /model@_global_.model: tabular

_target_: surefoot.data.table.TableData
name: table
kind: table
path: ??? # Delimited text, JSON, Parquet or a spreadsheet.
target: ???
task: null # classification or regression. null infers it from the target column.

id: null # The column of row ids. The saved model and the report contain ids only if it is set.
weight: null # A column of sample weights.
ignore: []
na_values: [] # Additional missing-value markers, for all columns.
keep_outliers: false # true keeps extreme targets, and disables missing-value sentinel detection.

# Column lists that override type inference.
numbers: []
dates: []
categories: []
text: []

group: null # Rows with equal values in this column stay in one split.
time: null # The column for a time-based split: the latest rows are the test split.
test_path: null # A separate file of test rows.

# Parsing options for an ambiguous file. null detects them.
sheet: null
decimal: null
day_first: null

validation: 0.1 # Unused by model=tabular, which validates on its folds.
calibration: 0.1
folds: null # Regression: calibrate on out-of-fold predictions. null does so for small tables.
test: 0.2 # 0 trains a final model, without a test split.
keep: 1.0
split_seed: 0
