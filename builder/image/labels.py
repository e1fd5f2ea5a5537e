"""The labels that say what an image is. Nothing here depends on the machine or on how a source was fetched."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from builder.image.scripts import SCRIPTS_LABEL, current_version
from builder.oci.model import Image
from builder.recipe.manifest import Manifest
from builder.recipe.sources.remotes import local_folder
from builder.support.files import canonical_json

Kind = Literal["complete", "partial", "layer-only"]
LABELS_FORMAT = "1"
KIND_LABEL = "dayzero.kind"
BASE_DIGEST_LABEL = "org.opencontainers.image.base.digest"
_DESCRIPTION_LABEL = "org.opencontainers.image.description"
_WARNINGS = {
    "partial": "INCOMPLETE: parts of the recipe are missing; see the label dayzero.missing",
    "layer-only": "NOT RUNNABLE: dayzero's files alone, without the base image",
}


def foreign_labels(image: Image) -> dict[str, str]:
    """Those that no build writes."""
    ours = ("dayzero.", BASE_DIGEST_LABEL, _DESCRIPTION_LABEL)
    return {name: value for name, value in image.labels.items() if not name.startswith(ours)}


def tag_for(tag: str, kind: str) -> str:
    """An image that is not whole never gets a whole image's tag."""
    suffix = "" if kind == "complete" else f"-{kind}"
    return tag if tag.endswith(suffix) else tag + suffix


def labels_of_kind(kind: Kind, missing: Sequence[str]) -> dict[str, str]:
    labels = {KIND_LABEL: kind, "dayzero.missing": ", ".join(missing), _DESCRIPTION_LABEL: _WARNINGS.get(kind)}
    return {name: value for name, value in labels.items() if value}


def labels_for(
    manifest: Manifest,
    *,
    kind: Kind,
    method: str,
    commits: Mapping[str, str | None],
    patches: Sequence[Mapping[str, Any]],
    tables: Sequence[Mapping[str, Any]],
    base_digest: str | None,
    missing: Sequence[str] = (),
) -> dict[str, str]:
    labels: dict[str, str | None] = {
        "dayzero.format": LABELS_FORMAT,
        **labels_of_kind(kind, missing),
        "dayzero.method": method,
        "dayzero.manifest": manifest.name,
        "dayzero.model": manifest.model,
        "dayzero.gpu": manifest.gpu,
        "dayzero.patches": canonical_json(patches).decode(),
        "dayzero.tables": canonical_json(tables).decode(),
        "dayzero.profiles": ",".join(manifest.profiles),
        SCRIPTS_LABEL: current_version(),
        BASE_DIGEST_LABEL: base_digest,
    }
    for name, pin in manifest.pins.items():
        # A release's wheel tells no commit, so there only the manifest's own word is recorded.
        labels[f"dayzero.{name}.commit"] = pin.commit if pin.release else commits.get(name)
        labels[f"dayzero.{name}.release"] = pin.release
        labels[f"dayzero.{name}.git"] = pin.git if pin.is_remote and not local_folder(pin.git) else None
        if pin.from_base:
            labels[f"dayzero.{name}.from"] = "base"
        elif pin.image:
            labels[f"dayzero.{name}.from"] = "image"
        elif pin.path:
            labels[f"dayzero.{name}.from"] = "folder"
        else:
            labels[f"dayzero.{name}.from"] = None
    return {name: value for name, value in labels.items() if value}
