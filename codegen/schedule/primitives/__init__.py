"""The schedule primitives. Each takes a graph, and returns a new one or raises `Illegal`."""
