"""Making a quantised checkpoint with AMD Quark, and making sglang load one."""
