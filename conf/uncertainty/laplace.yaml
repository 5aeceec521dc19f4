_target_: surefoot.uncertainty.Laplace
name: laplace
prior_precision: null # null maximizes the marginal likelihood.
