# Go positions from Minigo's .tfrecord.zz files, or from SGF files, which are converted once into
# the user's cache. The split is by game.
_target_: runner.data.go.go
path: ???              # a file, a folder, a glob or a list
size: null             # of the board; null: the commonest
shuffle_buffer: 50000  # positions
keep: 1.0              # the share of the training positions that each epoch shows
symmetries: true       # a random one of the eight for each training position
val_path: null         # files of its own for a split
test_path: null
val_fraction: 0.05
test_fraction: 0.05
folds: null
fold: 0
split_seed: 0
