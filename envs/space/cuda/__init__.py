"""The rules and postprocessors that only a GPU uses, one to a file."""
