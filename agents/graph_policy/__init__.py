"""A policy for the open space: a graph network that has learnt from demonstrations.

Reading guide. `inputs` turns the graph observation into the network's arrays, and `network` is the
arithmetic, for NumPy and torch alike. `playing` runs episodes with it, and `policy` stores it.
`teacher` picks the schedules to learn from, `ordering` puts their moves into one order, `mistakes`
adds wrong ones, `demonstrations` records and stores them, and `training` clones them. Only
`training` needs torch.
"""
