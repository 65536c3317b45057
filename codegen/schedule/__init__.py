"""How it is computed: the state of a schedule, its primitives and its bounds."""
