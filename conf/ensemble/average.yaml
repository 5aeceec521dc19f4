name: average
members: 10
early_exit: true # Classification: skip the remaining members once a row's margin is decisive.
