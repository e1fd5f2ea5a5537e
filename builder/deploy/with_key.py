"""Runs sglang with the key in a file, and keeps the key out of `ps` and out of the log, where sglang prints it."""

import os
import runpy
import signal
import sys
import threading


def copy_log(pipe: int, key: str) -> None:
    with open(pipe, errors="replace") as lines:
        for line in lines:
            sys.stdout.write(line.replace(key, "(hidden)"))


def supervise(server: int, pipe: int, key: str) -> int:
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(server, number))
    signal.signal(signal.SIGINT, lambda number, frame: os.kill(server, number))
    copier = threading.Thread(target=copy_log, args=(pipe, key), daemon=True)
    copier.start()
    while (ended := os.wait())[0] != server:  # orphans are ours to reap
        pass
    copier.join(5)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    key_file = sys.argv.pop(1)
    with open(key_file, encoding="utf-8-sig", errors="replace") as file:
        key = file.read().strip()
    # With an empty key, sglang would ask for none.
    if len(key) < 16 or not all(each.isascii() and (each.isalnum() or each in "-._~+/=") for each in key):
        sys.exit(f"{key_file} must hold one key of 16 or more letters, digits and -._~+/=")
    reading, writing = os.pipe()
    if server := os.fork():
        os.close(writing)
        sys.exit(supervise(server, reading, key))
    os.dup2(writing, 1)
    os.dup2(writing, 2)
    sys.argv.append(f"--api-key={key}")
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
