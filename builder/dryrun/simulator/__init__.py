"""The dry run's own process: real sglang on a simulated GPU.

It runs in sglang's environment or in the built image, so it needs only Python 3.10 and torch, and imports
nothing else of dayzero. It reads a job from a file, and writes what happens to another, as lines of JSON.
"""
