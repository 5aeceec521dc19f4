_target_: surefoot.uncertainty.spreads.Explicit
name: explicit
samples: 100
