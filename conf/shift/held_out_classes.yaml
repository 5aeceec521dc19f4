name: held_out_classes
classes: null # The classes to exclude from training. null: the last fifth of the classes.
rows: 2000
