"""Training: the loop that turns a ``Problem`` into weights. It knows no keywords."""
