# @package _global_
# Use with -m and train.init_from. Searches for the best way to divide a FLOPs budget among the
# layers of the Fashion-MNIST convnet. For another model, add its data and model settings.
defaults:
  - override /data: fashion_mnist
  - override /model: convnet
  - override /learner: channel_prune
  - override /decay: cosine
  - override /sweep: tpe

learner:
  flops: 0.03
  by: loss
  shares: [1.0, 1.0, 1.0]
optimizer:
  lr: 3.0e-3
train:
  init_from: ???
  epochs: 1
objective:
  metric: val/accuracy
sweep:
  trials: 16
  random_trials: 6
  space:
    learner.shares.0: tag(log,interval(0.2,5))
    learner.shares.2: tag(log,interval(0.2,5))
