"""Shots under noise, and those of wide circuits. docs/backends.md explains how it works."""
