"""Device-specific code."""
