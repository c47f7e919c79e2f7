# Gradual magnitude pruning of the kernels, on the cubic schedule.
_target_: runner.learners.prune.Prune
sparsity: 0.75     # the share of zeros at the end
ratios: equal      # for each kernel: equal, size, global (one threshold), a list, or {LAYER: RATIO}
shares: [1.0]      # tilts what is kept, from the first layer to the last, at the same sparsity
begin: 0.1         # as shares of the run
end: 0.5
every: 100         # the most steps between new masks
spare_ends: true   # leave the first and the last kernel alone
