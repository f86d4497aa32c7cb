"""Side-by-side timing against plain PyTorch."""
