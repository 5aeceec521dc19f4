_target_: surefoot.nn.heads.Softmax
name: softmax
