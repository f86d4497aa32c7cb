"""Records the torch calls that a step makes, and matches later calls against the record."""
