"""Models and data for the demos."""
