"""What stands above a patch's diff: its author, its reasons and its limits."""

import email.header
import re
from contextlib import suppress
from dataclasses import replace
from email.errors import HeaderParseError
from pathlib import Path
from typing import TYPE_CHECKING

from builder.patches.model import Commit, FileChange, Patch
from builder.recipe.gpu_models import COMPUTE_UNITS
from builder.support.errors import BadInput
from builder.support.files import decode_text
from builder.support.suggest import did_you_mean

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

PATCH_FORMAT = 1
# Where the words end: git's line above the diffstat, or what diff and quilt put above a file.
END_OF_WORDS = re.compile(rb"^(---\n|diff -\S+ .*\n|Index: .*\n)", re.MULTILINE)
_MAIL_FIELD = re.compile(r"^(From|Author|Date|Subject): *(.*(?:\n[ \t].*)*)", re.MULTILINE)


def _decoded(field: str) -> str:
    text = " ".join(part.strip() for part in field.split("\n"))
    with suppress(HeaderParseError, LookupError, UnicodeError):
        if "=?" in text:
            return str(email.header.make_header(email.header.decode_header(text)))
    return text


def describe_commit(header: bytes, changes: tuple[FileChange, ...], path: Path) -> Commit:
    words = decode_text(END_OF_WORDS.split(header)[0]).strip()
    top, _, body = words.partition("\n\n")
    fields = {name: _decoded(value) for name, value in _MAIL_FIELD.findall(top)}
    if "Subject" in fields:
        subject = re.sub(r"^\[[^]]*PATCH[^]]*\] *", "", fields["Subject"])
        message = f"{subject}\n\n{body}".strip()
    else:
        message = words or path.stem
    subject = message.split("\n")[0]
    return Commit(header, changes, subject, message, fields.get("From") or fields.get("Author"), fields.get("Date"))


def trailer(patch: Patch, name: str) -> str | None:
    words = decode_text(END_OF_WORDS.split(patch.commits[0].header)[0])
    found = re.search(rf"^{name}:[ \t]*(.*?)[ \t]*$", words, re.MULTILINE | re.IGNORECASE)
    return found[1] if found else None


def _version_range(patch: Patch) -> "SpecifierSet | None":
    if not (versions := trailer(patch, "Applies-To")):
        return None
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return SpecifierSet(versions, prereleases=True)
    except InvalidSpecifier as error:
        raise BadInput(
            f"{patch.path}: Applies-To is {versions!r}, which is not a version range",
            hint="write it like: Applies-To: >=0.5.14,<0.5.16",
        ) from error


def read_limits(patch: Patch) -> Patch:
    if (version := trailer(patch, "Dayzero-Format")) not in (None, str(PATCH_FORMAT)):
        raise BadInput(f"{patch.path} has format {version}; this dayzero reads {PATCH_FORMAT}", hint="upgrade dayzero")
    specifiers = _version_range(patch)
    gpus = tuple((trailer(patch, "GPUs") or "").lower().replace(",", " ").split())
    for gpu in gpus:
        if gpu not in COMPUTE_UNITS:
            raise BadInput(f"{patch.path}: GPUs names {gpu!r}", hint=did_you_mean(gpu, COMPUTE_UNITS))
    return replace(patch, versions=specifiers, gpus=gpus, proof_name=trailer(patch, "Proof"))
