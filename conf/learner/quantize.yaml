# Quantisation-aware training, with evenly spaced levels.
_target_: runner.learners.quantize.Quantize
bits: 8                # 2 to 8, a list with one value per kernel, or {LAYER: BITS}
activation_bits: null  # also quantise after each ReLU; null: activations stay floats
per: channel           # use one value range per tensor, channel or bucket
bucket_size: 256
spare_ends: true       # leave the first and the last kernel as floats
