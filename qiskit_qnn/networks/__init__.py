"""A circuit as a differentiable function of features and weights, for your own training loop."""
