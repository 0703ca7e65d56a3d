"""From keywords and rows to a problem, and from a problem to trained weights."""
