"""Machine code: writing LLVM, compiling it, and keeping the result on disk."""
