"""`associate`: tests of a phenotype's effect on methylation in each cell type.

In the order of a run:

- `hypothesis` builds the tested and the nuisance columns.
- `adjustment` estimates the nuisance parameters from a subsample of sites, with
  `random_intercepts`, `heteroscedasticity` and `permutation_null`. The result is a
  `WhitenedDesign`.
- `scan` runs `association_block` over all sites, and `postprocessing` computes the p-values.
- `phenotype_result` runs the optional `permutation_test`, and builds the `result_table`.

Throughout, n is the number of samples, d of the phenotype's columns, k of the tested cell types,
and m = k d of the effects.
"""
