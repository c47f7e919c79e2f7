# Your own function: data._target_=MODULE.FUNCTION, plus data.ARGUMENT=VALUE. It returns what
# model.fit takes, a dictionary of that by split, or a trialrun.Source. These can be set too, and
# go to your function instead if it has a parameter of the same name:
#   live: auto             stream a pipeline; auto: unless it must be read once, to be split
#   steps_per_epoch: null  the length of an epoch of a live pipeline
#   scale: auto            divide uint8 by 255; auto: images, unless the model is compiled or rescales
#   augment._target_       a function that changes each training batch, such as mixup
_target_: ???
val_fraction: 0.15  # used for the splits that your function does not return
test_fraction: 0.15  # beside a validation split of your own, only if you set it
folds: null  # cross-validation: cut the non-test data into this many folds
fold: 0  # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
