"""Shots under noise, and those of wide circuits. See docs/contributing/simulator.md."""
