_target_: surefoot.ood.MaxSoftmax
name: softmax
