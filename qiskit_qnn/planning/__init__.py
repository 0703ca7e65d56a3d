"""Deciding what a fit's keywords leave out: its model, its schedule, and the use of its budget."""
