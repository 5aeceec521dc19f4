_target_: surefoot.nn.heads.SquaredError
name: squared_error
