"""Starting a sglang server and talking to it."""
