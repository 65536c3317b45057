"""The observation `"graph"`: the schedule so far as tables of nodes and edges.

Reading guide. `columns` names every column and link. `schedule` turns a schedule into the tables of
its stages, loops, accesses and strides, and `question` adds the pending decision, whose choices and
earlier answers get their nodes from `pointers`. `sizes` says how many rows a workload may need, and
`observer` pads the tables to those.
"""
