# Random search: independent samples from the swept choices and intervals.
method: random
trials: 20  # configs to try, each with every seed. sweep.budget or sweep.max_minutes replaces it
seed: 0     # the sampler's seed
