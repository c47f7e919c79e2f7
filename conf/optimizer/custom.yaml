# Your own function or class that returns a keras.Optimizer: optimizer._target_=MODULE.NAME.
_target_: ???
lr: 1.0e-3
