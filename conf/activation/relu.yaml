name: relu
base: relu
distribution: null
per_channel: false
