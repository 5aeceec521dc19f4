name: stochastic
base: relu
distribution: uniform # uniform is U(0, 2); gaussian and bernoulli have the same variance.
per_channel: false
layers: [] # Module name patterns, for custom and fine-tuned models. Empty selects automatically.
