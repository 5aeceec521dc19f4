name: wandb
project: surefoot
entity: null
group: null # In a sweep, null uses the name of the sweep's directory.
# For the next two keys, null means true for the built-in public data sets and false for all others.
log_model: null # Upload model/, which contains categories, vocabulary and training targets.
log_rows: null # Upload the prediction table, and the figures that show rows, images or labels.
