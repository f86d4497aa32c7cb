"""cgtop's own CUDA kernels."""
