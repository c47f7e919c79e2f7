# Images of a few characters, named TEXT.png or TEXT_ANYTHING.png.
_target_: runner.data.captcha.captcha
path: null              # null: draw them once, into the user's cache, by the next three
alphabet: "0123456789"
length: 4
count: 20000
size: [32, 80]          # height and width to resize to
skip_bad: false         # leave out files that cannot be read
crop: 0.05              # in training: the largest share of each side to cut off
brightness: 0.0         # the largest change of each, as a share
contrast: 0.0
val_path: null          # files of its own for a split
test_path: null
val_fraction: 0.05
test_fraction: 0.05
folds: null
fold: 0
split_seed: 0
