# A folder with images/ and masks/, paired by name. A mask holds class numbers, a palette's
# indices, or 0 and 255.
_target_: runner.data.masks.masks
path: ???
size: null       # a side, or [HEIGHT,WIDTH]; null: the commonest, shrunk to at most 224
channels: null   # 1 or 3; null: 1 if the images are grey
classes: []      # names for the class numbers
void: null       # the value of pixels to ignore
skip_bad: false  # leave out files that cannot be read or have no partner
flip: null       # in training: horizontal, vertical or both
crop: 0.0        # the largest share of each side to cut off
brightness: 0.0  # the largest change of each, as a share
contrast: 0.0
val_path: null   # folders of its own for a split
test_path: null
val_fraction: 0.15
test_fraction: 0.15
folds: null
fold: 0
split_seed: 0
