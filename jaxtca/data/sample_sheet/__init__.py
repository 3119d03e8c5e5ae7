"""Parse the sample sheet's variables, and encode them by formulas."""
