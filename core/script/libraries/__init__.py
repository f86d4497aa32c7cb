"""Stand-ins for what a script uses beside torch: Lightning, loggers and progress bars."""
