"""Running the test on candidates, and keeping the results."""
