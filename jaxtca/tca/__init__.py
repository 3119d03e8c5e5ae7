"""Tensor Composition Analysis (Rahmani et al. 2019): `fit`, its `Model`, and `tensor`.

Equation numbers refer to that paper. `estimation` runs one of two estimators:

- `method="shrunk"`: `empirical_bayes` estimates the priors, and `shrinkage_block` applies them.
- `method="ml"`: `ml_passes` schedules the maximum-likelihood fits of `ml_block`.

`posterior` computes the tensor, and the `refit` modules re-estimate the cell fractions.
"""
