# tf.train.Example records, streamed: plain, GZIP or ZLIB.
_target_: runner.data.tfrecord.tfrecord
path: ???              # a file, a folder, a glob or a list of them
features: {}           # NAME: {type: float, int, text, image or raw; shape: […]; for raw, dtype}
inputs: []             # the input features; []: all that have no other role
target: label
weight: null           # the feature with the sample weights
classes: []            # names for the class numbers
shuffle_buffer: 10000  # in records
pixel_range: null      # [BLACK,WHITE] for images of more than 8 bits; null: learned

group: null            # records with the same value of this feature stay in the same split
time: null             # the feature with the time: the latest records are held out
val_path: null         # separate files for validation, in place of val_fraction
test_path: null        # separate files for the test, in place of test_fraction
val_fraction: 0.15
test_fraction: 0.15
folds: null            # cross-validation: cut the non-test data into this many folds
fold: 0                # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
