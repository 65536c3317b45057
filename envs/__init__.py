"""Operators and datasets, the search space, and the Gymnasium environment over them."""
