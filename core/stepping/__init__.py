"""The graphed step, and what every driver needs around it."""
