"""Makes graphs of stretches of calls, launches them, and hands out their results."""
