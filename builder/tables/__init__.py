"""The kinds of tuned table: reading, checking, looking up and baking their rows."""
