# RMSProp. FaceNet's recipe: optimizer.momentum=0.9 optimizer.epsilon=1.0
# Keras starts the mean square at 0 and TF1 started it at 1, so the first steps are larger here.
_target_: keras.optimizers.RMSprop
lr: 1.0e-3
rho: 0.9  # decay of the gradient's mean square
momentum: 0.0
epsilon: 1.0e-7  # added inside the root
centered: false  # true: divide by the variance instead of the mean square
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
