"""Capture and replay, on CUDA and on the CPU tape."""
