"""`meta`: fixed-effect meta-analysis of the summary statistics of several cohorts."""
