# A stack of GRUs that predicts the next byte.
_target_: runner.models.byte_gru.byte_gru
width: 256
layers: 1
embedding: 64  # the size of each byte's embedding; null: one-hot
dropout: 0.0   # on each layer's input and on the last layer's output, but not on the RNN state
_space_:  # what a search tries if it is given no ranges
  width: [128, 256, 512]
  dropout: interval(0, 0.3)
