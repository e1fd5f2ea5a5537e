"""Every failure that a user can meet, with its exit code."""

from collections.abc import Iterable


class DayzeroError(Exception):
    """One line on what went wrong, the evidence, and what to do next."""

    exit_code = 1

    def __init__(self, message: str, *, details: Iterable[str] = (), hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.details = tuple(details)
        self.hint = hint


class CheckFailed(DayzeroError):
    """The input was understood, and it is not right."""

    exit_code = 1


class FailureNotAttached(CheckFailed):
    """A published image has failed, and its registry does not know: another machine could still release it."""

    exit_code = 4


class BadInput(DayzeroError):
    """A file or argument cannot be used as it is."""

    exit_code = 2


class Unavailable(DayzeroError):
    """Something outside is missing or out of reach."""

    exit_code = 3


class NotFound(Unavailable):
    """The other side answered, and it does not have the thing."""
