"""The search space: rules that ask for named decisions, and what finishes and mutates them."""
