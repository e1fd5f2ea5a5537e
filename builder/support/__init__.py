"""Errors, files, the cache, HTTP, subprocesses and stored reports: what every stage needs."""
