"""A GPU schedule's features and its analytic estimate, read from the plan with no lowering."""
