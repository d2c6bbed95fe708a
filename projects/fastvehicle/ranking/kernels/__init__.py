"""The CPU and GPU implementations of ranking, behind one interface."""
