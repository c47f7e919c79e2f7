# RMSProp. FaceNet's recipe: optimizer.momentum=0.9 optimizer.epsilon=1.0
# Keras starts the mean square at 0 and TF1 started it at 1, so the first steps are larger here.
_target_: keras.optimizers.RMSprop
lr: 1.0e-3
rho: 0.9  # decay of the squared gradient's moving average
momentum: 0.0
epsilon: 1.0e-7  # added inside the square root
centered: false  # true: divide by the variance instead of the mean square
weight_decay: null  # decoupled weight decay; for an L2 term in the loss, use train.l2
clipnorm: null  # clip each tensor's gradient by its own norm; train.clip_norm uses the global norm
clipvalue: null  # clip each element of the gradient
global_clipnorm: null  # Keras's equivalent of train.clip_norm
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(1e-4, 3e-2))
