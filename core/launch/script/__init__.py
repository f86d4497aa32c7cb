"""Runs a script as `python` would. Nothing here imports torch before the script does."""
