"""The Lightning driver."""
