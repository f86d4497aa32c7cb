"""Events, commands and frames: what a run and its viewers say to each other."""
