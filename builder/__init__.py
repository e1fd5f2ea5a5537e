"""dayzero: a patch set and reproducible container builder for sglang on AMD ROCm."""

from builder.compat import aliases

__version__ = "0.1.0"

aliases.install()
