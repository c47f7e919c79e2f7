# For a table: embeddings of its numbers, categories, dates and text, under dense layers.
_target_: runner.models.tabular.tabular
embeds_columns: true  # data=csv gives it codes and terms, in place of one-hot categories
width: null           # units per hidden layer; null: 128 to 512, by the number of rows
depth: 3              # hidden layers; 0 adds up the columns' effects
activation: relu      # any Keras activation name
dropout: 0.15         # the dropout rate after each hidden layer
frequency: 0.1        # of the waves that embed a number, at first; higher resolves finer detail
term_dropout: 0.5     # the fraction of a text's terms that each training step hides
_space_:  # what a search tries if it is given no ranges
  width: [128, 256]
  depth: [2, 3]
  dropout: interval(0, 0.5)
  frequency: tag(log, interval(0.05, 1))
