# Adam. FaceNet's recipe: optimizer.epsilon=0.1
_target_: keras.optimizers.Adam
lr: 1.0e-3
beta_1: 0.9  # decay of the gradient's mean
beta_2: 0.999  # decay of the gradient's mean square
epsilon: 1.0e-7  # TF1's default was 1e-8
amsgrad: false
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
