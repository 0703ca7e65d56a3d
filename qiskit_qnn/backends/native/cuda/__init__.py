"""The simulator's kernel for NVIDIA's GPUs. Numba compiles it, and CuPy holds its memory."""
