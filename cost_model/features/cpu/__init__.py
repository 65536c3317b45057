"""A CPU schedule's features and its analytic estimate, read from its bounds with no lowering."""
