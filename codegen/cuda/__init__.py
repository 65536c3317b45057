"""The CUDA back end: a plan of the launches, lowering, PTX, the emulator and the runtime."""
