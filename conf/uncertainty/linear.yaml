_target_: surefoot.uncertainty.spreads.Linear
name: linear
