"""Which step to try next, and what the trials say. Pure functions, with no build and no test."""
