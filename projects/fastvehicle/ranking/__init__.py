"""Compute distances from features. Imports torch only for a GPU."""
