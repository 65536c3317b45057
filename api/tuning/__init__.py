"""Searches against the hardware: `tune`, `tune_tasks` and `collect`."""
