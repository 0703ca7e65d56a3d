"""Measurements of speed, memory and cost. They are run by hand, not in CI."""
