# Optuna's tree-structured Parzen estimator, which draws near what has scored well.
method: tpe
trials: 20         # configs to try, each under every seed. null: as many as sweep.max_minutes allows
random_trials: 10  # the first ones are drawn at random
seed: 0            # of the draws
