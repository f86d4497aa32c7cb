"""Findings: why a step will not capture, or would replay wrongly."""
