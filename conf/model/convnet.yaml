# Stages of convolution and 2x2 pooling, then dense layers. For images.
_target_: runner.models.convnet.convnet
filters: [32, 64]  # channels per stage; each stage halves the height and width
kernel_size: 3
widths: [128]      # units per dense layer
activation: relu   # any Keras activation name
batch_norm: false  # after each convolution
dropout: 0.25      # the dropout rate before each dense layer and before the logits
_space_:  # what a search tries if it is given no ranges
  filters: [[16, 32], [32, 64], [64, 128]]
  widths: [[64], [128], [256]]
  dropout: interval(0, 0.5)
