"""fastvehicle's config keys, and reading config files."""
