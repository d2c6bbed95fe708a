"""The persistent search index. Imports no torch."""
