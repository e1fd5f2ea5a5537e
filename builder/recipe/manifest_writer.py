"""Writing a manifest whole, or changing its values while its comments and layout stay."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import tomlkit

from builder.recipe.manifest import Limits, Manifest, Pin
from builder.recipe.manifest_format import MANIFEST_FORMAT
from builder.recipe.manifest_reader import LIMIT_KEYS, PIN_KEYS
from builder.support.files import decode_verbatim, encode_verbatim


def pin_values(pin: Pin) -> dict[str, Any]:
    """Every key that names a source; None for those that must go."""
    values = {key: getattr(pin, key) or None for key in PIN_KEYS}
    return {**values, "path": str(pin.path) if pin.path else None}


def edited_manifest(path: Path, changes: Mapping[str, Mapping[str, Any]]) -> bytes:
    text = decode_verbatim(path.read_bytes())
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    for section, values in changes.items():
        table = document.setdefault(section, tomlkit.table())
        for key, value in values.items():
            if value is None:
                table.pop(key, None)
            elif table.get(key) != value:
                table[key] = value
    edited = tomlkit.dumps(document)
    return encode_verbatim(edited.replace("\n", "\r\n") if "\r\n" in text else edited)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: _given(value) if isinstance(value, Mapping) else value for key, value in values.items()}
    return {key: value for key, value in nested.items() if value not in (None, (), [], {})}


def manifest_text(manifest: Manifest, workspace_root: Path) -> bytes:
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
    signatures = beside(next(iter(manifest.log_signatures), None))
    document = {
        "format": MANIFEST_FORMAT,
        "model": manifest.model,
        "gpu": manifest.gpu,
        "compute_units": manifest.compute_units,
        **upstreams,
        "base": {"image": manifest.base, **{f"{name}_path": path for name, path in manifest.package_paths.items()}},
        "source_build": {"base": manifest.source_base, "packages": manifest.source_packages},
        "env": manifest.env,
        "smoke": {"skip": manifest.smoke_skip, "signatures": signatures, **limits},
        "accept": manifest.accept.to_json(),
        "moe": {
            "shape": manifest.moe_shape and asdict(manifest.moe_shape),
            "require": manifest.required_tokens,
            "tables": [_given({**asdict(pin), "name": None, "file": beside(pin.file)}) for pin in manifest.tables],
        },
        "profiles": {name: {**asdict(profile), "name": None} for name, profile in manifest.profiles.items()},
        **msgspec.to_builtins(dict(manifest.sections), enc_hook=beside),
    }
    return tomlkit.dumps(_given(document)).encode()
