# @package _global_
# A strong first model for the table in data.path, which predicts the column data.target.
defaults:
  - override /data: csv
  - override /model: tabular
  - override /optimizer: adamw
  - override /decay: cosine
  - override /sweep: auto

task:
  auc: true
  non_negative: true
optimizer:
  lr: 5.0e-3
  beta_2: 0.95
  weight_decay: 0.3
  _space_:
    lr: tag(log, interval(3e-3, 3e-2))
    weight_decay: tag(log, interval(0.02, 1))
train:
  epochs: auto
  ema: 0.99
  patience: 12
