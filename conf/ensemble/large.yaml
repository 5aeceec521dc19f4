defaults:
  - cascade
  - /model@large_model: wide_resnet
  - _self_

name: large
