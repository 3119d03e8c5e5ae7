"""Shared-kernel Bayesian screening: `screen` and `fit_kernels`."""
