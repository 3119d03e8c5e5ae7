"""`regress`: tests of cell-type-specific methylation as a predictor of a phenotype."""
