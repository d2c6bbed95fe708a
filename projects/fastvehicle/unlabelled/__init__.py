"""Unsupervised training: pseudo-labels are recomputed from the network's features each epoch."""
