"""Comparing runs in tables."""
