"""From a config to its driver."""
