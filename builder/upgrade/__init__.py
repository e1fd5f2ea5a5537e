"""`dayzero rebase`: moving whole recipes, and saying what will behave differently."""
