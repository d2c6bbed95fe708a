"""Dataset records and readers. Imports no torch."""
