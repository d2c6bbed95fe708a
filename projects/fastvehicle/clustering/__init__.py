"""Identities without labels: linking and pseudo-labels."""
