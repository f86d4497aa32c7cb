"""Following: the user's Python runs, its torch calls are matched with recordings, and graphs do the work."""
