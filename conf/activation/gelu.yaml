name: gelu
base: gelu
distribution: null
per_channel: false
