"""The predicted law of the MAE."""
