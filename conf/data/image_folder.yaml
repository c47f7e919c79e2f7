# A folder of images for each class. They are checked and resized once, into the user's cache.
_target_: runner.data.image_folder.image_folder
path: ???
size: null       # a side, or [HEIGHT,WIDTH]; null: the commonest, shrunk to at most 224
channels: null   # 1 or 3; null: 1 if the images are grey
skip_bad: false  # leave out files that cannot be read

flip: null       # in training: horizontal, vertical or both
crop: 0.0        # the largest share of each side to cut off
brightness: 0.0  # the largest change of each, as a share
contrast: 0.0
saturation: 0.0

group: null      # a regular expression: files whose names match it alike stay in one split
val_path: null   # folders of its own for a split
test_path: null
val_fraction: 0.15
test_fraction: 0.15
folds: null      # cross-validation: the part that is not the test is cut into this many
fold: 0          # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
