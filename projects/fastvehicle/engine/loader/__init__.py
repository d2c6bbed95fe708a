"""The training data loader."""
