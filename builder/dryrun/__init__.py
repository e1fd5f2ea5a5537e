"""Running sglang on a simulated GPU, and reading what happened."""
