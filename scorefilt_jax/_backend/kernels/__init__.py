"""Time loops as CUDA kernels, written from the same step functions that run on a CPU."""
