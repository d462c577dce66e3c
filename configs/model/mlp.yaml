# @package _global_
# A ReLU classifier of images. With no data.path, it reads MNIST from the Hub.
model:
  kind: mlp
  layers: 2  # hidden ones
  width: 512
  features: 784
  classes: 10
  init_std: 0.1  # of weights and biases

seq_len: 1  # a row is one image
