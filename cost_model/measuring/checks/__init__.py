"""Checks a kernel's values against the NumPy reference, before its time counts."""
