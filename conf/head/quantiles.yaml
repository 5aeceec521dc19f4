_target_: surefoot.nn.heads.Quantiles
name: quantiles
