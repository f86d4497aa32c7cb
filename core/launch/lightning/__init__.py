"""A config whose model is a LightningModule."""
