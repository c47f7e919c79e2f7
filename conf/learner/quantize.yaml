# Quantisation-aware training, to evenly spaced levels.
_target_: runner.learners.quantize.Quantize
bits: 8                # 2 to 8, a list, or {LAYER: BITS}
activation_bits: null  # after each ReLU; null: they stay float
per: channel           # what has a range of its own: tensor, channel or bucket
bucket_size: 256
spare_ends: true       # the first and the last kernel stay float
