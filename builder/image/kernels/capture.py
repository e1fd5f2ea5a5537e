"""A capture: the kernels that servers compiled on a node, in one file that a manifest pins."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from builder.image.kernels.files import MAX_SIZE, read_archive, write_archive
from builder.image.kernels.made_for import MadeFor
from builder.recipe.kernels_section import CapturePin
from builder.runners.server.profile import Profile
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import content_key, parse_json_object, read_limited, readable_json, sha256, write_atomic
from builder.support.formats import as_stored

CAPTURE_FORMAT = 1
_ABOUT = "capture.json"
_AFRESH = "remove `captured` from [kernels]; `dayzero ship` captures the kernels again"


class AboutCapture(Struct):
    made_for: MadeFor
    site: str  # the image's site-packages
    profiles: dict[str, str]  # a hash of each that was served
    format: int = CAPTURE_FORMAT


class Capture(NamedTuple):
    about: AboutCapture
    files: Mapping[str, bytes]

    def to_bytes(self) -> bytes:
        return write_archive({**self.files, _ABOUT: readable_json(msgspec.to_builtins(self.about))})


def profile_hash(profile: Profile, model: str) -> str:
    return content_key(profile.server_args(model), dict(profile.env))[:16]


def save_capture(capture: Capture, folder: Path, stem: str) -> CapturePin:
    """Its name has its hash, so that the file which a manifest pins is never overwritten."""
    data = capture.to_bytes()
    pin = CapturePin(folder / f"{stem}-{sha256(data)[:12]}.tar.gz", sha256(data))
    write_atomic(pin.file, data)
    return pin


def read_capture(pin: CapturePin) -> Capture:
    if not pin.file.is_file():
        raise BadInput(f"kernels.captured names {pin.file}, which is not there", hint=f"restore it, or {_AFRESH}")
    data = read_limited(pin.file, MAX_SIZE)
    if sha256(data) != pin.sha256.lower():
        is_pointer = data.startswith(b"version https://git-lfs")
        raise CheckFailed(
            f"{pin.file} does not have the hash that kernels.captured pins",
            hint="run: git lfs pull" if is_pointer else f"restore it, or {_AFRESH}",
        )
    files = read_archive(data, pin.file)
    about = parse_json_object(files.pop(_ABOUT, b"{}"), f"{_ABOUT} in {pin.file}", _AFRESH)
    if isinstance(about.get("format"), int) and about["format"] > CAPTURE_FORMAT:
        raise BadInput(
            f"{pin.file} has format {about['format']}; this dayzero reads {CAPTURE_FORMAT}", hint="upgrade dayzero"
        )
    return Capture(as_stored(about, AboutCapture, pin.file, _AFRESH), files)


def joined(captures: Sequence[Capture]) -> Capture:
    """Those that were made for the same image as the last. Where two have a file, the later one counts."""
    last = captures[-1].about
    files: dict[str, bytes] = {}
    profiles: dict[str, str] = {}
    for capture in captures:
        if capture.about.made_for == last.made_for:
            files |= capture.files
            profiles |= capture.about.profiles
    return Capture(AboutCapture(last.made_for, last.site, profiles), files)
