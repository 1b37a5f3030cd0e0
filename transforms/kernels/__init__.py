"""The code that reads and writes pixels, for the CPU and for CUDA. The transforms only set its parameters."""
