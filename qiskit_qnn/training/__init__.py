"""Training: keywords and rows become a ``Problem``, which the loop turns into trained weights."""
