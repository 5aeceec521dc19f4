name: paths
clusters: null # k of k-means: a number, or a list with one per layer. null uses the elbow method.
target_accuracy: null # Required of good paths. null allows a fifth of the model's error rate.
