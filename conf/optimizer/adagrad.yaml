# Adagrad. These defaults are FaceNet's recipe.
_target_: keras.optimizers.Adagrad
lr: 0.05
initial_accumulator_value: 0.1
epsilon: 1.0e-7  # added inside the square root; TF1 had none
weight_decay: null  # decoupled weight decay; for an L2 term in the loss, use train.l2
clipnorm: null  # clip each tensor's gradient by its own norm; train.clip_norm uses the global norm
clipvalue: null  # clip each element of the gradient
global_clipnorm: null  # Keras's equivalent of train.clip_norm
_space_:  # what a search tries if it is given no ranges
  lr: tag(log, interval(3e-3, 1))
