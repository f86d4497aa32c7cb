"""`graphed` and `watch`, for a loop that the user wrote."""
