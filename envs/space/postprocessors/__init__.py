"""Postprocessors finish a candidate once every decision is made, or raise `Rejected`."""
