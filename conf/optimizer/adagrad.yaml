# Adagrad. As it stands, this is FaceNet's recipe.
_target_: keras.optimizers.Adagrad
lr: 0.05
initial_accumulator_value: 0.1
epsilon: 1.0e-7  # added inside the root; TF1 had none
weight_decay: null  # decoupled from the gradient; train.l2 is the coupled kind
clipnorm: null  # clips each tensor's gradient by its norm; train.clip_norm clips them together
clipvalue: null  # clips each element of the gradient
global_clipnorm: null  # Keras's form of train.clip_norm
