"""The engine: it trains a model, data and an optimizer in a background thread."""
