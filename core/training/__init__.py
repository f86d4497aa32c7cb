"""The drivers: the engine, and the user's own loop. Importing this package does not import torch."""
