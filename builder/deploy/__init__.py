"""`dayzero deploy`: the files that serve a profile of a published image."""
