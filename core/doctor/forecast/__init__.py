"""Probes that predict what a step's Python will do."""
