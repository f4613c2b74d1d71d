"""Machine code: writing LLVM, compiling it and linking it."""
