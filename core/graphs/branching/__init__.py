"""Independent kernels on parallel branches of a CUDA graph."""
