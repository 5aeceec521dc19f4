_target_: my_model.LitClassifier
net:
  _target_: my_model.ConvNet
  width: 16
learning_rate: 3e-3
