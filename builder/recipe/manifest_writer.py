"""Writing a manifest whole, or changing its values while its comments and layout stay."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from tomlkit.items import Item

from builder.recipe.kernels_section import KERNELS, kernels_section
from builder.recipe.manifest import Limits, Manifest, Pin, TablePin
from builder.recipe.manifest_format import MANIFEST_FORMAT
from builder.recipe.manifest_reader import LIMIT_KEYS, PIN_KEYS
from builder.recipe.python_section import python_section
from builder.recipe.toml_files import read_toml
from builder.recipe.upstreams import MOE_KIND
from builder.support.files import decode_verbatim, encode_verbatim

_A_GUESS = "a guess: no registry has confirmed this tag; `dayzero lock` checks it"


def pin_values(pin: Pin) -> dict[str, Any]:
    """Every key that names a source; None for those that must go."""
    values = {key: getattr(pin, key) or None for key in PIN_KEYS}
    return {**values, "path": str(pin.path) if pin.path else None}


def base_value(image: str, *, is_a_guess: bool) -> str:
    return tomlkit.string(image).comment(_A_GUESS) if is_a_guess else image  # type: ignore[return-value]


def _opened(path: Path) -> tuple[tomlkit.TOMLDocument, str]:
    """The document, and its line ending."""
    text = decode_verbatim(path.read_bytes())
    return tomlkit.parse(text.replace("\r\n", "\n")), "\r\n" if "\r\n" in text else "\n"


def _set(table: Any, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if value is None:
            table.pop(key, None)
        elif isinstance(value, list | tuple) and isinstance(items := table.get(key), list):
            # One by one, which keeps the list's lines and comments.
            for _, start, end, first, last in reversed(
                SequenceMatcher(None, list(map(str, items)), value).get_opcodes()
            ):
                for place, item in zip(range(start, end), value[first:last], strict=False):
                    if items[place] != item:
                        items[place] = item
                for item in reversed(value[first + end - start : last]):
                    items.insert(end, item)
                for place in reversed(range(start + last - first, end)):
                    del items[place]
        elif isinstance(value, Mapping) and isinstance(table.get(key), Mapping):
            _set(table[key], value)
        elif table.get(key) != value:
            table[key] = value
            item = table.item(key) if hasattr(table, "item") else None
            if item is not None and not isinstance(value, Item) and _A_GUESS in item.trivia.comment:
                item.trivia.comment = item.trivia.comment_ws = ""


def edited_manifest(path: Path, changes: Mapping[str, Mapping[str, Any]]) -> bytes:
    document, line_end = _opened(path)
    for section, values in changes.items():
        if section in ("profiles", "moe"):  # their values are tables
            for name, keys in values.items():
                _set(document.setdefault(section, tomlkit.table(True)).setdefault(name, tomlkit.table()), keys)
        else:
            _set(document.setdefault(section, tomlkit.table()), values)
    return encode_verbatim(tomlkit.dumps(document).replace("\n", line_end))


def _fits_moe_tables(pin: TablePin) -> bool:
    return pin.kind == MOE_KIND and not pin.rebuild


def _entry(pin: TablePin, folder: Path) -> dict[str, Any]:
    file = os.path.relpath(pin.file, folder) if pin.file else None
    return _given({**asdict(pin), "name": None, "file": file, "rebuild": pin.rebuild or None})


def with_tables(manifest: Manifest, pins: Sequence[TablePin]) -> bytes:
    """Its file with these in [[tables]]. One that is there already only gains `rebuild`."""
    (document, line_end) = _opened(manifest.path)
    folder = manifest.path.parent
    own = manifest.tables[len(manifest.tables) - _count_of_tables(manifest) :]
    if "tables" not in document:  # a list of its own hides the one that it inherits
        document["tables"] = tomlkit.aot()
        document["tables"].extend(_entry(pin, folder) for pin in own)
    entries: Any = document["tables"]
    places = {(pin.file, pin.sha256): place for place, pin in enumerate(own)}
    for pin in pins:
        if (place := places.get((pin.file, pin.sha256))) is None:
            entries.append(_entry(pin, folder))
        elif pin.rebuild:
            entries[place]["rebuild"] = True
    return encode_verbatim(tomlkit.dumps(document).replace("\n", line_end))


def _count_of_tables(manifest: Manifest) -> int:
    files = map(read_toml, (manifest.path, *manifest.parents))
    return next((len(data["tables"]) for data in files if "tables" in data), 0)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _given(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    return {key: value for key, value in nested.items() if value not in (None, (), [], {})}


def manifest_text(manifest: Manifest, workspace_root: Path, *, base_is_a_guess: bool = False) -> bytes:
    """For a file in the folder of `manifest.path`. It extends no other."""

    def beside(path: Path | None) -> str | None:
        return os.path.relpath(path, manifest.path.parent) if path else None

    upstreams = {
        name: {
            "git": pin.git,
            **pin_values(pin),
            "overlay": name in manifest.overlays or None,
            "patches": os.path.relpath(manifest.series[name].folder, workspace_root),
            "skip_patches": manifest.series[name].skip,
        }
        for name, pin in manifest.pins.items()
    }
    limits = {
        key: round(getattr(manifest.limits, name) * units, 9)
        for key, (name, units) in LIMIT_KEYS.items()
        if getattr(manifest.limits, name) != getattr(Limits, name)
    }
    folder = manifest.path.parent
    for_moe = list(filter(_fits_moe_tables, manifest.tables))
    signatures = beside(next(iter(manifest.log_signatures), None))
    document = {
        "format": MANIFEST_FORMAT,
        "model": manifest.model,
        "gpu": manifest.gpu_name or manifest.gpu,
        "compute_units": None if manifest.compute_units == manifest.gpu_model.compute_units else manifest.compute_units,
        **upstreams,
        "base": {
            "image": base_value(manifest.base, is_a_guess=base_is_a_guess),
            **{f"{name}_path": path for name, path in manifest.package_paths.items()},
        },
        "source_build": {"base": manifest.source_base, "packages": manifest.source_packages},
        "weights": {manifest.model: manifest.weights_sha256},
        "env": manifest.env,
        "smoke": {"skip": manifest.smoke_skip, "signatures": signatures, **limits},
        "accept": manifest.accept.to_json(),
        "moe": {
            "shape": manifest.moe_shape and asdict(manifest.moe_shape),
            "require": manifest.required_tokens,
            "tables": [{k: v for k, v in _entry(pin, folder).items() if k != "kind"} for pin in for_moe],
        },
        "tables": [_entry(pin, folder) for pin in manifest.tables if pin not in for_moe],
        "eval": manifest.evaluation
        and {**asdict(manifest.evaluation), "data": beside(manifest.evaluation.data), "require": None},
        "profiles": {name: {**asdict(profile), "name": None} for name, profile in manifest.profiles.items()},
        **msgspec.to_builtins(dict(manifest.sections), enc_hook=beside),
    }
    given = _given(document)
    if python_section(manifest.sections).patches == {}:  # unlike none, this keeps the workspace's series out
        given.setdefault("python", {})["patches"] = tomlkit.inline_table()
    if kernels := kernels_section(manifest.sections):  # an empty list is not the default
        given.setdefault(KERNELS, {})["ahead_of_time"] = list(kernels.ahead_of_time)
    return tomlkit.dumps(given).encode()
