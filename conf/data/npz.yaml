# NumPy arrays: an .npz file, or a folder of .npy files, which are memory-mapped.
_target_: runner.data.npz.npz
path: ???
inputs: x           # a key, or the name of an .npy file
scale: auto         # divide uint8 by 255; auto: images, unless the model is compiled or rescales
target: "y"         # classes, numbers, or rows of 0 and 1
weight: null        # the key of the sample weights
classes: []         # names for the class numbers
standardize: false  # scale the last axis to mean 0 and variance 1, measured on the training split

group: null         # examples with the same value under this key stay in the same split
time: null          # the key of the times: the latest examples are held out
val_path: null      # separate files for validation, in place of val_fraction
test_path: null     # separate files for the test, in place of test_fraction
val_fraction: 0.15
test_fraction: 0.15  # beside val_path, only if you set it
folds: null         # cross-validation: cut the non-test data into this many folds
fold: 0             # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
