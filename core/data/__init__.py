"""Batches, from the user's data to the device."""
