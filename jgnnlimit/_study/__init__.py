"""Convergence studies: sweep, store, fit and plot."""
