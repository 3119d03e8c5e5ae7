"""Statistical methods that do not depend on any one analysis. Importing it does not import JAX."""
