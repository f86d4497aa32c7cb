"""What each module of a model does: overflows, norms, time and memory."""
