"""The files that are stored in an output directory."""
