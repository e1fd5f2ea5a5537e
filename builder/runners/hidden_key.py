"""Keeping a server's key off command lines, which every user of its node can read with `ps`."""

from dataclasses import replace

from builder.runners.interface import Job

KEY_VARIABLE = "DAYZERO_SERVER_KEY"
_LAUNCH = ["python3", "-m", "sglang.launch_server"]
# sglang reads no key from its environment. If the variable was lost on the way, this stops, and serves nobody.
_LAUNCH_WITH_KEY = (
    "import os, runpy, sys; "
    f"sys.argv += ['--api-key', os.environ.pop({KEY_VARIABLE!r})]; "
    "runpy.run_module('sglang.launch_server', run_name='__main__', alter_sys=True)"
)


def with_hidden_key(job: Job) -> Job:
    """A server's job with its key in KEY_VARIABLE. Any other job stays as it is."""
    words = list(job.command)
    if words[:3] != _LAUNCH or words[-2] != "--api-key":
        return job
    command = ["python3", "-c", _LAUNCH_WITH_KEY, *words[3:-2]]
    return replace(job, command=command, env={**job.env, KEY_VARIABLE: words[-1]})
