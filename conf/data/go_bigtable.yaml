# The newest games in Minigo's Bigtable table, streamed. The split is by game.
_target_: runner.data.go_bigtable.go_bigtable
project: ???
instance: ???
table: ???
window: 500000         # how many games to use. The set of games is fixed when the run begins
shuffle_buffer: 50000  # in positions
keep: 1.0              # the fraction of the training positions to use in each epoch
symmetries: true       # give each training position a random one of the board's eight symmetries
val_fraction: 0.05
test_fraction: 0.05
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
