# Gradual magnitude pruning of the kernels, on the cubic schedule.
_target_: runner.learners.prune.Prune
sparsity: 0.75     # the fraction of zeros at the end
ratios: equal      # per kernel: equal, size, global (one threshold), a list, or {LAYER: RATIO}
shares: [1.0]      # relative amounts to keep, first layer to last, at the same total sparsity
begin: 0.1         # when pruning begins, as a fraction of the run
end: 0.5           # when it reaches the final sparsity
every: 100         # the most steps between mask updates
spare_ends: true   # do not prune the first and the last kernel
