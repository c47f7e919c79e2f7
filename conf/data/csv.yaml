# A table: CSV, TSV or Parquet. The run's header says what each column was taken for.
_target_: runner.data.csv.csv
path: ???        # a file, a folder, a glob or a list
target: ???      # the column to predict, or a list of them
drop: []         # columns to leave out
categories: []   # columns that are labels, although they look like numbers or ids
numbers: []      # columns that are numbers, although they look like ids
weight: null     # a column that weighs each row's loss
missing: []      # what stands for a gap, besides an empty cell, NA, N/A, NaN, null, ? and -
encoding: null   # null: UTF-8, UTF-16 or Windows-1252, whichever it is
decimal: null    # point or comma; null: as the numbers show
day_first: null  # in dates such as 01/02/2024; null: as the dates show

group: null      # a column whose equal values stay in one split
time: null       # a column of dates or numbers: the latest rows are held out
val_path: null   # files of its own for a split
test_path: null
val_fraction: 0.15
test_fraction: 0.15
folds: null      # cross-validation: the part that is not the test is cut into this many
fold: 0          # the one to validate on. In a sweep, folds are repeats, like seeds
split_seed: 0
