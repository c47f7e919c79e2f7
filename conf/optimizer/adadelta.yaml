# Adadelta. FaceNet's recipe: optimizer.rho=0.9 optimizer.epsilon=1e-6
_target_: keras.optimizers.Adadelta
lr: 1.0  # the paper's; Keras's default of 1e-3 barely moves the weights
rho: 0.95  # decay of both mean squares
epsilon: 1.0e-7
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
