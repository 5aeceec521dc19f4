_target_: surefoot.uncertainty.spreads.Implicit
name: implicit
samples: 100
