"""The inputs of an analysis: the dataset, sample sheet, design, sample QC and subsets."""
