"""File I/O, logging and threads. Imports neither torch nor datasets."""
