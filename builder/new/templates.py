"""A chat template that a launch script names beside itself, which must go into the image."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from builder.recipe.sources.plain_files import PlainFile
from builder.runners.server.profile import Profile

_FLAG = "--chat-template"
_IN_THE_IMAGE = "/templates"


def with_templates(profiles: Sequence[Profile], script: Path) -> tuple[list[Profile], list[PlainFile]]:
    """The profiles with each template at its place in the image, and the files that go there."""
    places: dict[Path, str] = {}
    changed = []
    for profile in profiles:
        named = profile.value_of(_FLAG)
        if named and (file := (script.parent / named).resolve()).is_file():
            is_taken = f"{_IN_THE_IMAGE}/{file.name}" in places.values()
            place = places.setdefault(file, f"{_IN_THE_IMAGE}/{profile.name + '-' if is_taken else ''}{file.name}")
            changed.append(replace(profile, args=tuple(place if word == named else word for word in profile.args)))
        else:
            changed.append(profile)
    return changed, [PlainFile(file, place) for file, place in places.items()]
