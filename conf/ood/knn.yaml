_target_: surefoot.ood.NearestNeighbors
name: knn
k: 10
