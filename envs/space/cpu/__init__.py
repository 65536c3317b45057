"""The rules that only a CPU uses, one to a file."""
