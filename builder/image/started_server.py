"""A server that has passed the gate's checks and is still running, so that it can be measured too."""

from collections.abc import Callable
from typing import NamedTuple

from builder.recipe.sources.weights import Weights
from builder.runners.server.client import Server
from builder.runners.site import Target
from builder.runners.workers import Worker


class StartedServer(NamedTuple):
    server: Server
    worker: Worker
    target: Target
    weights: Weights | None
    confirm: Callable[[], None]  # afterwards: raises JobLost if what was measured cannot be believed
