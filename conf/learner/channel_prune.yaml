# Removes whole channels and units before step 0, and then fine-tunes.
_target_: runner.learners.channel_prune.ChannelPrune
flops: 0.5     # the fraction of the FLOPs to keep
by: magnitude  # how to rank channels: magnitude, or loss (their effect on the loss)
shares: [1.0]  # relative amounts to keep, first layer to last, within the same FLOPs
multiple: 4    # round the widths of the wider layers down to a multiple of this
