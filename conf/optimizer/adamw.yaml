# Adam with decoupled weight decay.
_target_: keras.optimizers.AdamW
lr: 1.0e-3
beta_1: 0.9  # decay of the gradient's mean
beta_2: 0.999  # decay of the gradient's mean square
epsilon: 1.0e-7
amsgrad: false
weight_decay: 0.004  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
