# 1,797 handwritten digits of 8x8 pixels. They come with scikit-learn, so no download is needed.
_target_: runner.data.digits.digits
val_fraction: 0.15  # 0: no validation, and the best weights are the last
test_fraction: 0.15
folds: null  # cross-validation: the part that is not the test is cut into this many
fold: 0      # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
