# Your own function: data._target_=MODULE.FUNCTION, with its arguments beside it. It returns
# (inputs, targets), a tf.data.Dataset, a dictionary of those by split, or a trialrun.Source.
_target_: ???
val_fraction: 0.15  # for the splits that it does not return
test_fraction: 0.15
folds: null
fold: 0
split_seed: 0
