"""A script's run: the script keeps its process, and another beside it keeps the run."""
