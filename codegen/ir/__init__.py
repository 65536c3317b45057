"""Writes LLVM IR as text, for every back end."""
