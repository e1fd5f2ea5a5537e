"""`dayzero rebase`: moving a whole recipe to another upstream, and saying what will behave differently."""
