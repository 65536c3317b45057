"""Compiles, checks and times candidates, in a worker process or on a cluster."""
