"""`dayzero search`: the fastest profile for a workload."""
