"""Extraction of vehicle crops from a video and its tracker's output."""
