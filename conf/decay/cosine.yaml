# The learning rate falls to end_factor * optimizer.lr along half a cosine wave.
_target_: runner.training.schedules.cosine
end_factor: 0.0
steps: null  # the length of the decay, in steps
epochs: null  # or in epochs. With neither: the rest of the run after warm-up
warmup_steps: 0  # first raise the learning rate linearly to optimizer.lr over this many steps
warmup_epochs: null  # or over this many epochs
_space_:  # what a search tries if it is given no ranges
  end_factor: interval(0, 0.2)
