"""Sealed modules inside a followed step."""
