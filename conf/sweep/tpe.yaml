# Optuna's tree-structured Parzen estimator, which samples near the configs that scored well.
method: tpe
trials: 20         # configs to try, each with every seed. A budget or a deadline replaces it
random_trials: 10  # this many configs are sampled at random first
seed: 0            # the sampler's seed
