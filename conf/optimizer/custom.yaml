# Your own function or class that returns a keras.Optimizer: optimizer._target_=MODULE.NAME.
_target_: ???
lr: 1.0e-3
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(1e-5, 1e-1))
