"""The GPUs' power draw, from amd-smi."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from builder.support import process


def _socket_watts(value: Any) -> Iterator[float]:
    """amd-smi's JSON is nested differently from release to release, and gives units in some."""
    for name, item in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        if name != "socket_power":
            yield from _socket_watts(item)
        elif isinstance(watts := item.get("value") if isinstance(item, dict) else item, int | float):
            yield watts


@contextmanager
def sampling_watts(enabled: bool) -> Iterator[list[float]]:
    """The total of all GPUs, about once a second. It stays empty where amd-smi gives none."""
    samples: list[float] = []
    finished = threading.Event()

    def sample() -> None:
        while True:
            try:
                watts = list(
                    _socket_watts(
                        json.loads(process.run(["amd-smi", "metric", "--power", "--json"], timeout=20).stdout)
                    )
                )
            except ValueError:
                watts = []
            samples.extend([sum(watts)] if watts else [])
            if finished.wait(1):
                return

    sampler = threading.Thread(target=sample, daemon=True)
    if enabled and process.is_installed("amd-smi"):
        sampler.start()
    try:
        yield samples
    finally:
        finished.set()
        if sampler.is_alive():
            sampler.join()
