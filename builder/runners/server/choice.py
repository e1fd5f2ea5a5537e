"""Which server a command examines: one that it starts from an image, or one that is running."""

from dataclasses import dataclass

from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.workers import HERE, Where
from builder.support.errors import BadInput


@dataclass(frozen=True)
class ServerChoice:
    image: str | None = None
    url: str | None = None
    model_path: str | None = None
    timeout: float = READY_SECONDS
    request_timeout: float = REQUEST_SECONDS
    where: Where = HERE

    def __post_init__(self) -> None:
        if self.url and self.image:
            raise BadInput(
                "--url and --image exclude each other: we cannot tell which image a server runs", hint="leave one out"
            )
