"""sglang on an imagined GPU, and the environment that it runs in."""
