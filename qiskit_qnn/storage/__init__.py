"""The model file, which checkpoints are too, and its migrations."""
