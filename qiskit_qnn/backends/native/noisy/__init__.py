"""Shots under noise on our own simulator. docs/backends.md explains how it works."""
