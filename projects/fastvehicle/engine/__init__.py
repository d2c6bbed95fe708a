"""Training, and models built from configs."""
