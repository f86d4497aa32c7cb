"""YAML to a checked, typed config."""
