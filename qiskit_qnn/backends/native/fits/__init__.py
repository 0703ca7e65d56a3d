"""Many steps of a fit in one compiled call: angles, head, loss, gradient, update and validation."""
