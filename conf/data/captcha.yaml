# Images of a few characters, named TEXT.png or TEXT_ANYTHING.png.
_target_: runner.data.captcha.captcha
path: null              # null: generate images once, into the user's cache, from the next three
alphabet: "0123456789"
length: 4
count: 20000
size: [32, 80]          # height and width to resize to
skip_bad: false         # skip files that cannot be read
pixel_range: null       # [BLACK,WHITE] for images of more than 8 bits; null: learned
crop: 0.05              # random crops in training: the largest fraction of each side to cut off
brightness: 0.0         # the largest random change in training, as a fraction
contrast: 0.0           # likewise
val_path: null          # separate files for validation, in place of val_fraction
test_path: null         # separate files for the test, in place of test_fraction
val_fraction: 0.05
test_fraction: 0.05
folds: null             # cross-validation: cut the non-test data into this many folds
fold: 0                 # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
