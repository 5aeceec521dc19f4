"""Cluster-path analysis of a trained model: Tao (2019), "Deep Neural Network Ensembles".

Each layer's activations are clustered with k-means. A row's *path* is its cluster in each layer,
and a *split* is the transition from a cluster of one layer to a cluster of the next. A path is
*good* if the row is near its cluster centers and each split has enough training rows and validation
accuracy, and *bad* otherwise. `analysis.ClusterPaths` is the entry point.
"""
