_target_: surefoot.ood.Mahalanobis
name: mahalanobis
normalize: true # L2-normalize the features (Mahalanobis++). false follows Lee et al. (2018).
