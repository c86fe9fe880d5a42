"""Proving that a loss splits over the rows of its batch, for micro-batches and for devices.

1. `two_sizes.py` traces the loss on the whole batch and on a slice, and finds what differs.
2. `rows.py` follows each slice's rows through the whole batch's trace, up to the sums over rows.
3. `batch_sums.py` and `loss_tail.py` check what the loss does with those sums.
4. `whole_loss.py` builds a loss for slices that add up to the whole batch's.

An operation that stands in the way raises `JoinsRows`, which the step turns into an error.
"""
