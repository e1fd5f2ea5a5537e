"""dayzero: a patch set and reproducible container builder for sglang on AMD ROCm."""

__version__ = "0.1.0"
