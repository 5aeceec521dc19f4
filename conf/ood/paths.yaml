_target_: surefoot.ood.PathDistance
name: paths
