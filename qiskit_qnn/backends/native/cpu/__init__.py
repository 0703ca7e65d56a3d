"""The kernel for the CPU. docs/performance.md explains how it works."""
