"""Kernels, distributions, random graph models and graphs."""
