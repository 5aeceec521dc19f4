# @package model
backbone:
  image_size: 224 # Photographs have a higher resolution than CIFAR-10 images.
