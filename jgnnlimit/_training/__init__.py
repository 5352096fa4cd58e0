"""Training, and weights on disk."""
