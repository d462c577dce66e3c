# @package _global_
# The MNIST example of Graphcore's jax-scalify. data.path is a folder of IDX files, or the Hub's.
defaults:
  - override /model: mlp
  - override /optimizer: sgd

epochs: 10
batch_size: 128
