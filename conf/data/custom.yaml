# Your own function: data._target_=MODULE.FUNCTION, plus data.ARGUMENT=VALUE. It returns (inputs,
# targets), a tf.data.Dataset, a dictionary of those by split, or a trialrun.Source.
_target_: ???
val_fraction: 0.15  # used for the splits that your function does not return
test_fraction: 0.15
folds: null  # cross-validation: cut the non-test data into this many folds
fold: 0  # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
