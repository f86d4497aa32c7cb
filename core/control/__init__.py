"""Commands, metric rows, health, profiles and rank votes, for every driver."""
