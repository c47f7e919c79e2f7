# Zalando's 70,000 images of clothes, 28x28 pixels, with their own test split of 10,000.
_target_: runner.data.fashion_mnist.fashion_mnist
path: null  # a folder with the four IDX files. null: download them once into the user's cache
val_fraction: 0.1  # of the 60,000 training images
folds: null  # cross-validation: cut the non-test data into this many folds
fold: 0      # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
