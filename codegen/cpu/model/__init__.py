"""Many kernels as one native call: the steps of a whole model.

| module | job |
| --- | --- |
| `plan` | lays out the weights and the arena, and writes the tables that `steps.ll` follows |
| `running` | loads a plan into this process |
| `export` | writes a plan as an object file, a header and a file of weights |
"""
