"""The quick gate's checks that are files of a workspace. Each runs inside the image, with the helpers that it imports."""

import ast
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from builder.recipe.manifest import Manifest
from builder.recipe.shipped import check_files
from builder.support.errors import BadInput
from builder.support.files import MB, content_key, decode_verbatim, read_limited, require_utf8, sha256

CHECK_FORMAT = 1
MAIN_FILE = "check.py"
_TAKEN = ("gpu", "patched-files", "tuned-rows", "quick", "machine", "servers", "run")  # by the gate's own rows
_SETTING = re.compile(r"^#\s*(format|needs|architectures|reaches):[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
_HELPER = re.compile(r"^\s*(?:from|import)\s+(_\w+)", re.MULTILINE)


class GpuCheck(NamedTuple):
    name: str
    path: Path
    files: Mapping[str, bytes]  # MAIN_FILE and its helpers, with plain line endings
    needs_gpu: bool
    # By these `dayzero new` tells whether the check bears on a model.
    architectures: Sequence[str]
    reaches: Sequence[str]  # parts of the names of sglang's files

    @property
    def sha256(self) -> str:
        return content_key({name: sha256(data) for name, data in self.files.items()})

    def bears_on(self, architecture: str, reached_files: Sequence[str]) -> bool:
        if self.architectures and architecture not in self.architectures:
            return False
        return not self.reaches or any(part in file for part in self.reaches for file in reached_files)


def _text_of(path: Path) -> str:
    text = decode_verbatim(read_limited(path, MB), path).replace("\r\n", "\n")
    require_utf8(text, path)
    return text


def _with_helpers(path: Path, text: str) -> dict[str, bytes]:
    """A helper is a file `_NAME.py` beside the check, or among the proofs."""
    texts = {MAIN_FILE: text}
    waiting = _HELPER.findall(text)
    while waiting:
        name = f"{waiting.pop()}.py"
        places = [file for file in (path.with_name(name), path.parent.parent / "proofs" / name) if file.is_file()]
        if places and name not in texts:
            texts[name] = _text_of(places[0])
            waiting += _HELPER.findall(texts[name])
    return {name: each.encode() for name, each in texts.items()}


def read_check(path: Path) -> GpuCheck:
    if path.stem in _TAKEN or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", path.stem):
        raise BadInput(
            f"{path} cannot name a check",
            hint=f"use letters, digits, '.', '_' and '-', and none of {', '.join(_TAKEN)}",
        )
    text = _text_of(path)
    settings = {name.lower(): value for name, value in _SETTING.findall(text)}
    for name, allowed, advice in (("format", str(CHECK_FORMAT), "upgrade dayzero"), ("needs", "gpu", "write `gpu`")):
        if settings.get(name, allowed).lower() != allowed:
            raise BadInput(f"{path}: `# {name}: {settings[name]}` is not understood", hint=advice)
    architectures, reaches = (settings.get(name, "").replace(",", " ").split() for name in ("architectures", "reaches"))
    return GpuCheck(path.stem, path, _with_helpers(path, text), "needs" in settings, architectures, reaches)


def shipped_checks() -> dict[str, GpuCheck]:
    return {name: read_check(path) for name, path in check_files(None).items()}


def checks_of(manifest: Manifest) -> dict[str, GpuCheck]:
    files = check_files(manifest.gpu_checks)
    return {name: read_check(path) for name, path in files.items() if name not in manifest.smoke_skip}


def own_checks_of(manifest: Manifest) -> dict[str, GpuCheck]:
    """Those that differ from the shipped ones. An image holds them, so that it can be gated with no workspace."""
    shipped = {check.sha256: name for name, check in shipped_checks().items()}
    checks = checks_of(manifest)
    own = {name: check for name, check in checks.items() if shipped.get(check.sha256) != name}
    for check in own.values():
        _require_runnable(check)
    return own


def _require_runnable(check: GpuCheck) -> None:
    """What would fail on the GPU node, and can be seen here."""
    for name, data in check.files.items():
        try:
            module = ast.parse(data)
        except (SyntaxError, ValueError, RecursionError) as error:
            where = check.path if name == MAIN_FILE else f"{name}, a helper of {check.path},"
            raise BadInput(f"{where} is not valid Python: {error}", hint="correct it") from error
        if name == MAIN_FILE and not any(isinstance(n, ast.FunctionDef) and n.name == "check" for n in module.body):
            raise BadInput(f"{check.path} defines no check(request)", hint="define it, or start a helper's name with _")
