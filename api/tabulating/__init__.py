"""Makes tables: reduces a space, walks its tree, and compiles, checks and times every schedule."""
