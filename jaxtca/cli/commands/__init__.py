"""The subcommands. The module NAME defines the command NAME as the function `run_NAME`."""

# The first line of each function's docstring, which `jaxtca --help` prints without importing it.
COMMAND_SUMMARIES = {
    "ewas": "Run a whole study: fractions, fit, tests, cell-type calls, report.",
    "preprocess": "Compute betas and quality control from IDAT files.",
    "fit": "Fit the TCA model at every site, and save it.",
    "tensor": "Estimate each sample's methylation in each cell type.",
    "associate": "Test a phenotype for effects on methylation (X given Y).",
    "regress": "Test methylation for effects on a phenotype (Y given X).",
    "screen": "Find the sites at which groups of samples differ in distribution.",
    "meta": "Pool the studies of several cohorts in a meta-analysis.",
    "regions": "Find runs of neighbouring sites that change with the phenotype.",
    "meqtl": "Find variants that affect nearby methylation, by cell type.",
    "fractions": "Estimate each sample's cell fractions from a reference panel.",
    "refactor": "Estimate components of cell composition without a reference.",
    "convert": "Copy a matrix into a Zarr store, which later commands read fastest.",
    "simulate": "Write a simulated blood cohort and its true parameters.",
    "demo": "Analyse a simulated cohort, and compare the result with the truth.",
}
