"""Batched optimisation: the solver loop, and the optax transformations that it runs."""
