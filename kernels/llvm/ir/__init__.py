"""The parts from which every kernel emits its LLVM IR."""
