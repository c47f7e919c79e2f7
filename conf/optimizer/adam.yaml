# Adam. FaceNet's recipe: optimizer.epsilon=0.1
_target_: keras.optimizers.Adam
lr: 1.0e-3
beta_1: 0.9  # decay of the gradient's moving average
beta_2: 0.999  # decay of the squared gradient's moving average
epsilon: 1.0e-7  # TF1's default was 1e-8
amsgrad: false
weight_decay: null  # decoupled weight decay; for an L2 term in the loss, use train.l2
clipnorm: null  # clip each tensor's gradient by its own norm; train.clip_norm uses the global norm
clipvalue: null  # clip each element of the gradient
global_clipnorm: null  # Keras's equivalent of train.clip_norm
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(1e-4, 3e-2))
