"""Doing the same thing to several items at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(action: Callable[[Item], Result], items: Iterable[Item], at_most: int) -> list[Result]:
    """The results in order. After an error or Ctrl-C, what has not begun is dropped."""
    pool = ThreadPoolExecutor(at_most)
    try:
        return list(pool.map(action, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
