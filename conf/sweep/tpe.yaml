# Optuna's tree-structured Parzen estimator, which samples near the configs that scored well.
method: tpe
trials: 20         # configs to try, each with every seed. null: as many as fit in sweep.max_minutes
random_trials: 10  # this many configs are sampled at random first
seed: 0            # the sampler's seed
