# Zalando's 70,000 pictures of clothes, 28x28 pixels, with their own test split of 10,000.
_target_: runner.data.fashion_mnist.fashion_mnist
path: null  # a folder with the four IDX files. null: download them once into the user's cache
val_fraction: 0.1  # of the 60,000 training pictures
folds: null  # cross-validation: the part that is not the test is cut into this many
fold: 0      # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
