# Gradient descent with Nesterov momentum. As it stands, this is FaceNet's MOM recipe.
_target_: keras.optimizers.SGD
lr: 0.01
momentum: 0.9
nesterov: true
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
