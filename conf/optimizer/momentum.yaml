# Gradient descent with momentum. Keras includes the learning rate in the velocity and TF1 did not,
# so the two agree only while the learning rate is constant.
_target_: keras.optimizers.SGD
lr: 0.01
momentum: 0.9
nesterov: false
weight_decay: null  # decoupled weight decay; for an L2 term in the loss, use train.l2
clipnorm: null  # clip each tensor's gradient by its own norm; train.clip_norm uses the global norm
clipvalue: null  # clip each element of the gradient
global_clipnorm: null  # Keras's equivalent of train.clip_norm
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(1e-3, 0.3))
  momentum: interval(0.7, 0.98)
