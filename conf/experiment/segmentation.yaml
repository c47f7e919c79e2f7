# @package _global_
# A small U-Net on data.path, which holds images/ and masks/. Also try model=segnet.
defaults:
  - override /data: masks
  - override /model: unet
  - override /optimizer: adam
  - override /decay: cosine

data:
  size: 128
  flip: both
optimizer:
  lr: 5.0e-3
train:
  epochs: 12
  batch_size: 8
objective:
  metric: val/mean_iou
