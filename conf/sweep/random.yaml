# Independent draws from the swept choices and intervals.
method: random
trials: 20  # configs to try, each under every seed. null: as many as sweep.max_minutes allows
seed: 0     # of the draws
