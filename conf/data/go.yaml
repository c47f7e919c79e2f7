# Go positions from Minigo's .tfrecord.zz files, or from SGF files, which are converted once into
# the user's cache. The split is by game.
_target_: runner.data.go.go
path: ???              # a file, a folder, a glob or a list of them
size: null             # the board size; null: the most common one in the files
shuffle_buffer: 50000  # in positions
keep: 1.0              # the fraction of the training positions to use in each epoch
symmetries: true       # give each training position a random one of the board's eight symmetries
val_path: null         # separate files for validation, in place of val_fraction
test_path: null        # separate files for the test, in place of test_fraction
val_fraction: 0.05
test_fraction: 0.05
folds: null            # cross-validation: cut the non-test data into this many folds
fold: 0                # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
