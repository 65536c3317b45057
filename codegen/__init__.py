"""The compiler: the tensor language, schedules, lowering, and the CPU and CUDA back ends."""
