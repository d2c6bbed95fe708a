"""Modules, registries and weights."""
