"""`--runner kubernetes`, and the pod that it has in common with `deploy`."""
