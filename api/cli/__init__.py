"""The `metaschedule` command."""
