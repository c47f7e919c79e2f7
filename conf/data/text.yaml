# The bytes of any files, cut into one continuous sequence for each row of a batch.
_target_: runner.data.text.text
path: ???             # a file, a folder, a glob or a list of them
length: 64            # bytes per row in each training step
val_fraction: 0.1     # holds out the last files if there are five or more, else the last bytes
test_fraction: 0.0
most_held_out: 92160  # the most bytes to hold out for validation, and likewise for the test
val_path: null        # separate files for validation, in place of val_fraction
test_path: null       # separate files for the test, in place of test_fraction
