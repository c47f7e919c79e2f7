# Each kernel takes its values from a codebook, which k-means refits as it trains.
_target_: runner.learners.cluster.Cluster
bits: 4           # 2 to 8, a list, or {LAYER: BITS}
every: 50         # steps between refits
spare_ends: true  # the first and the last kernel stay float
