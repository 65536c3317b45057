"""The rules, one to a file. `metaschedule.envs.space.draft` says how to write one."""
