"""The kernel for the CPU. docs/contributing/simulator.md explains how it works."""
