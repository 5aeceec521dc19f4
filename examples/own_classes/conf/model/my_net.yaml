_target_: my_model.ConvNet
width: 16
