# 1,797 handwritten digits of 8x8 pixels. They come with scikit-learn, so no download is needed.
_target_: runner.data.digits.digits
val_fraction: 0.15  # 0: no validation, so the last weights count as the best
test_fraction: 0.15
folds: null  # cross-validation: cut the non-test data into this many folds
fold: 0      # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
