# Random search: independent samples from the swept choices and intervals.
method: random
trials: 20  # configs to try, each with every seed. null: as many as sweep.max_minutes allows
seed: 0     # the sampler's seed
