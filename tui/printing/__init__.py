"""A run as plain lines or JSON objects, where there is no dashboard."""
