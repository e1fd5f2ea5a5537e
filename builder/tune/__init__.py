"""`dayzero tables` and `dayzero moe`: checking, merging, finding and tuning rows."""
