# tf.train.Example records, streamed: plain, GZIP or ZLIB.
_target_: runner.data.tfrecord.tfrecord
path: ???              # a file, a folder, a glob or a list
features: {}           # NAME: {type: float, int, text, image or raw; shape: […]; for raw, dtype}
inputs: []             # the features to learn from; []: all that have no other role
target: label
weight: null           # a feature that weighs each example's loss
classes: []            # names for the class numbers
shuffle_buffer: 10000  # records

group: null            # a feature whose equal values stay in one split
time: null             # a feature: the latest examples are held out
val_path: null         # files of its own for a split
test_path: null
val_fraction: 0.15
test_fraction: 0.15
folds: null            # cross-validation: the part that is not the test is cut into this many
fold: 0                # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
