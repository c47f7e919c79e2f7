# The newest games in Minigo's Bigtable table, streamed. The split is by game.
_target_: runner.data.go_bigtable.go_bigtable
project: ???
instance: ???
table: ???
window: 500000         # games. Which ones is fixed when the run begins
shuffle_buffer: 50000  # positions
keep: 1.0              # the share of the training positions that each epoch shows
symmetries: true       # a random one of the eight for each training position
val_fraction: 0.05
test_fraction: 0.05
split_seed: 0
