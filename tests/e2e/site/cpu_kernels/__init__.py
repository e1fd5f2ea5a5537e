"""Kernels in plain torch, with which real sglang speculates on any CPU. They go into the tests' base, and no other."""
