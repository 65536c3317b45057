"""The compiler: expressions, compute graphs, schedules, bounds, lowering and the CPU runtime."""
