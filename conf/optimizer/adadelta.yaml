# Adadelta. FaceNet's recipe: optimizer.rho=0.9 optimizer.epsilon=1e-6
_target_: keras.optimizers.Adadelta
lr: 1.0  # as in the paper; Keras's default of 1e-3 barely moves the weights
rho: 0.95  # decay of the moving averages of the squared gradient and the squared update
epsilon: 1.0e-7
weight_decay: null  # decoupled weight decay; for an L2 term in the loss, use train.l2
clipnorm: null  # clip each tensor's gradient by its own norm; train.clip_norm uses the global norm
clipvalue: null  # clip each element of the gradient
global_clipnorm: null  # Keras's equivalent of train.clip_norm
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(0.1, 10))
