"""Re-ranking methods, and other changes to features or distances."""
