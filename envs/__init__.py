"""The search space, and the Gymnasium environments over it."""
