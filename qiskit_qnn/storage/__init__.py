"""The file format of saved models and checkpoints, and its migrations from earlier releases."""
