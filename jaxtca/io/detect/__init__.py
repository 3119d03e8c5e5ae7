"""Infer the encoding, header, IDs, column roles and value types of an input."""
