"""The primitives behind `StageHandle`. Each returns a new graph, or raises `Illegal`."""
