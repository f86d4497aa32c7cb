"""Run folders, the journal, and the socket between a run and its viewers."""
