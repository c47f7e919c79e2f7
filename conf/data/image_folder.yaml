# One subfolder of images per class, or images and a table of their labels. Folders such as train/
# and test/ are used as the splits. Images are checked and resized once, into the user's cache.
_target_: runner.data.image_folder.image_folder
path: ???
labels: null     # a table of file names and labels; null: each subfolder is a class
target: null     # its column or columns of labels; null: the one called label or class, or all
size: null       # one side, or [HEIGHT,WIDTH]; null: the most common size, at most 224
channels: null   # 1 or 3; null: 1 if the images are greyscale
skip_bad: false  # skip files that cannot be read, and labels that have no image
pixel_range: null  # [BLACK,WHITE] for images of more than 8 bits; null: from the training images

flip: null       # random flips in training: horizontal, vertical or both
crop: 0.0        # random crops in training: the largest fraction of each side to cut off
brightness: 0.0  # the largest random change in training, as a fraction
contrast: 0.0    # likewise
saturation: 0.0  # likewise

group: null      # a regular expression: file names with the same match stay in the same split
val_path: null   # a separate folder for validation, in place of val_fraction
test_path: null  # a separate folder for the test, in place of test_fraction
val_fraction: 0.15
test_fraction: 0.15
folds: null      # cross-validation: cut the non-test data into this many folds
fold: 0          # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
