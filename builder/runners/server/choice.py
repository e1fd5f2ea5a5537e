"""Which server a command examines: one that it starts from an image, or one that is running."""

from dataclasses import dataclass

from builder.runners.workers import HERE, Where
from builder.support.errors import BadInput


@dataclass(frozen=True)
class ServerChoice:
    image: str | None = None
    url: str | None = None
    model_path: str | None = None
    timeout: float = 3600
    request_timeout: float = 300
    where: Where = HERE

    def __post_init__(self) -> None:
        if self.url and self.image:
            raise BadInput(
                "--url and --image exclude each other: we cannot tell which image a server runs", hint="leave one out"
            )
