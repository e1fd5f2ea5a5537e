"""Workspaces, manifests and locks, and fetching what they name."""
