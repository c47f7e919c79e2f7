# Gradient descent with momentum. Keras keeps the rate inside the velocity, which TF1 did not,
# so the two agree only while the rate is constant.
_target_: keras.optimizers.SGD
lr: 0.01
momentum: 0.9
nesterov: false
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
