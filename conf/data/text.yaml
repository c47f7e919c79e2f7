# The bytes of any files, cut into continuous strips, one for each row of a batch.
_target_: runner.data.text.text
path: ???             # a file, a folder, a glob or a list
length: 64            # bytes of each strip in one batch
val_fraction: 0.1     # the last files, if there are five or more, else the last bytes
test_fraction: 0.0
most_held_out: 92160  # bytes, for each of the two
val_path: null        # files of its own for a split
test_path: null
