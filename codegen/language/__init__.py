"""What is computed: expressions, tensors, workloads and their NumPy reference."""
