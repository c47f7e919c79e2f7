# Stages of convolution, batch norm and pooling, dense layers, and a head for each character.
_target_: runner.models.captcha_net.captcha_net
filters: [32, 64, 128]
kernel_sizes: [5, 5, 3]
widths: [500, 500]
dropout: 0.0  # before the heads
_space_:  # what a search tries if it is given no ranges
  dropout: interval(0, 0.5)
