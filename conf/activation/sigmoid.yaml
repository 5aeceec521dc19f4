name: sigmoid
base: sigmoid
distribution: null
per_channel: false
