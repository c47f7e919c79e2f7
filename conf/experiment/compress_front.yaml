# @package _global_
# Use with -m and train.init_from. Like compress, but it also searches over the budget, which gives
# a Pareto front of accuracy against FLOPs.
defaults:
  - override /data: fashion_mnist
  - override /model: convnet
  - override /learner: channel_prune
  - override /decay: cosine
  - override /sweep: tpe

learner:
  by: loss
  shares: [1.0, 1.0, 1.0]
optimizer:
  lr: 3.0e-3
train:
  init_from: ???
  epochs: 1
objective:
  metric: [val/accuracy, model/flops]
sweep:
  trials: 16
  random_trials: 6
  space:
    learner.flops: tag(log,interval(0.01,0.5))
    learner.shares.0: tag(log,interval(0.2,5))
    learner.shares.2: tag(log,interval(0.2,5))
