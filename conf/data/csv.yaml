# A table: CSV, TSV, Excel, JSON Lines or Parquet. The run's header shows each column's type.
# For a stronger model, which also uses text, try experiment=table.
_target_: runner.data.csv.csv
path: ???        # a file, a folder, a glob or a list of them
target: ???      # the column to predict, or a list of them
drop: []         # columns to leave out
types: {}        # overrules a column's inferred type: {COLUMN: number, category, date, text or ignore}
categories: []   # columns whose type is category
numbers: []      # columns whose type is number
weight: null     # a column of sample weights
missing: []      # more markers for a missing value, besides empty, NA, N/A, NaN, null, ? and -
keep: []         # such markers that are real values, as in [NA] or [-999]

header: null     # the header's line, from 1, or false if there is none; null: find it
names: []        # the columns' names, in place of any header's
sheet: null      # a workbook's sheet, by name or number, or all; null: the one that has the target
encoding: null   # null: detect UTF-8, UTF-16 or Windows-1252
decimal: null    # the decimal mark, point or comma; null: infer it from the numbers
day_first: null  # whether 01/02/2024 is 1 February; null: infer it from the dates

group: null      # rows with the same value in this column stay in the same split
time: null       # a column of dates or numbers: the latest rows are held out
val_path: null   # separate files for validation, in place of val_fraction
test_path: null  # separate files for the test, in place of test_fraction
val_fraction: 0.15
test_fraction: 0.15
folds: null      # cross-validation: cut the non-test data into this many folds
fold: 0          # the fold to validate on. A sweep treats folds as repeats, like seeds
split_seed: 0
split_by: auto  # auto: keep related examples together; random: do not; order: hold out the last
