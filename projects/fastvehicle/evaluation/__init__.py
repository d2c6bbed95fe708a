"""Metrics, statistics and weight selection, computed from distances."""
