# Weight clustering: each kernel takes its values from a codebook that k-means keeps refitting.
_target_: runner.learners.cluster.Cluster
bits: 4           # 2 to 8, a list with one value per kernel, or {LAYER: BITS}
every: 50         # steps between refits
spare_ends: true  # leave the first and the last kernel as floats
