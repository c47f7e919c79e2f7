# Time series in a table, to forecast. experiment=forecast adds a model and a schedule.
_target_: runner.data.series.series
path: ???        # a file, a folder, a glob or a list of them
time: ???        # the column of dates or numbers that orders the rows, or a list such as [date,hour]
target: ???      # the column to forecast, or a list of them
horizon: ???     # how many steps to forecast
window: null     # how many steps to forecast from; null: from the horizon and the frequency
group: null      # the column, or a list of them, that tells several series apart
known: null      # the columns whose future is given; null: those that the rows to forecast have
season: null     # the steps in a season, as MASE and the baseline use it; null: from the frequency
drop: []         # columns to leave out. The others are inputs
types: {}        # overrules a column's inferred type: {COLUMN: number, category, date or ignore}
absent: null     # what a time without a row means: missing or zero; null: missing, unless in doubt
max_gap: null    # carry a value across this many missing steps, and use only unbroken windows
repeated: error  # for rows with the same time that differ: error, or the targets' mean, sum or last
val_fraction: 0.15   # the latest times are the test split, and those before them validation
test_fraction: 0.15

missing: []      # more markers for a missing value, besides empty, NA, N/A, NaN, null, ? and -
keep: []         # values that would be taken for missing, such as -999, and are real
header: null     # the header's line, from 1, or false if there is none; null: find it
names: []        # the columns' names, in place of any header's
sheet: null      # a workbook's sheet, by name or number; null: the first that has the target
encoding: null   # null: detect UTF-8, UTF-16 or Windows-1252
decimal: null    # the decimal mark, point or comma; null: infer it from the numbers
day_first: null  # whether 01/02/2024 is 1 February; null: infer it from the dates
