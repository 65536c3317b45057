"""The CPU back end: LLVM IR, machine code and the runtime that calls it."""
