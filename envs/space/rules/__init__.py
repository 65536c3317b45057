"""The rules that both kinds of target use. `space.draft` says how to write one."""
