"""`ewas`: a whole study, its result, and its saved form."""
