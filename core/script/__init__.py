"""The driver of a script that knows nothing of cgtop: it is followed from its first torch call."""
