"""The proved bound on the MAE."""
