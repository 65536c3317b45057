"""What a search is made of: the agent protocol, its trials, and a budget over many tasks."""
