"""The building blocks of generated code, from typed LLVM values up to the microkernel."""
