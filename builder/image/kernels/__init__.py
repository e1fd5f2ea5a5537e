"""Compiled kernels in an image: compiling them with no GPU, captures from a node, and their layer."""
