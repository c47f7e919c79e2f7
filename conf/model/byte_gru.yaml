# GRUs that predict each next byte.
_target_: runner.models.byte_gru.byte_gru
width: 256
layers: 1
embedding: 64  # numbers for each byte; null: one-hot
dropout: 0.0   # on each layer's input and on the last one's output, not on the state
