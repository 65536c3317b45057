"""Uses what a search has found: the best kernels, whole networks, and exports to C."""
