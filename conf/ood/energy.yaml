_target_: surefoot.ood.Energy
name: energy
