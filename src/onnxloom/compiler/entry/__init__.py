"""The native code that every executable holds besides its kernels. `executable.abi` describes its words."""
