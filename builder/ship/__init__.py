"""`dayzero ship`: the GPU day in one command."""
