# NumPy arrays: an .npz file, or a folder of .npy files, which are memory-mapped.
_target_: runner.data.npz.npz
path: ???
inputs: x           # a key, or the name of an .npy file. Images of uint8 are divided by 255
target: "y"         # classes, numbers, or rows of 0 and 1
weight: null        # a key whose values weigh each example's loss
classes: []         # names for the class numbers
standardize: false  # scale the last axis to mean 0 and variance 1, by the training split

group: null         # a key whose equal values stay in one split
time: null          # a key: the latest examples are held out
val_path: null      # files of its own for a split
test_path: null
val_fraction: 0.15
test_fraction: 0.15
folds: null         # cross-validation: the part that is not the test is cut into this many
fold: 0             # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
