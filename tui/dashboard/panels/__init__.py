"""The parts of a page: each turns what is known of a run into lines."""
