"""Patches to fast-reid, and access to its private names."""
