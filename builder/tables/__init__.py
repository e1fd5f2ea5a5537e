"""aiter's tuned MoE tables."""
