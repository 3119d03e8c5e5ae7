"""Structure among samples that an analysis must adjust for.

- `clusters` finds groupings of correlated samples, and `groupings` has the records of them.
- `latent_factors` estimates unrecorded factors, from the sites of `site_subsample`.
- `permutations` permutes a phenotype in a way that preserves the clusters.
"""
