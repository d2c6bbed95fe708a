"""The attribute dense network and distance-control module (Sun et al., 2023)."""
