"""Making an image's layer again from upstream's sources and what the image records."""

import io
import tarfile
from dataclasses import replace
from pathlib import Path

from builder.errors import CheckFailed
from builder.image.contents import Contents, layer_entries
from builder.image.scripts import scripts_of
from builder.image.survey import Survey
from builder.moe.baking import load_table
from builder.moe.table import parse_table, write_table
from builder.oci.layer import write_tar
from builder.oci.model import Image, manifest_for
from builder.patching.applying import PatchedTree
from builder.patching.parsing import parse_patch
from builder.recipe.manifest import TablePin
from builder.release.recorded import Recorded, files_in
from builder.sources.inputs import Inputs
from builder.sources.installed import image_tree
from builder.sources.tree import SourceTree
from builder.support.files import canonical_json, sha256


def _below_our_layer(image: Image) -> Image:
    config = canonical_json({**image.config, "rootfs": {"type": "layers", "diff_ids": image.diff_ids[:-1]}})
    return Image(manifest_for(image.family, config, image.manifest["layers"][:-1]), config, image.store)


def _source(recorded: Recorded, name: str, survey: Survey, inputs: Inputs) -> SourceTree:
    """The recipe at hand only supplies a git URL where the image records none."""
    own = inputs.manifest.pins[name]
    if recorded.label(f"{name}.from"):  # the base was checked to hold the very files that were patched
        told = {name: survey.packages[name].path}
        return image_tree(own.upstream, _below_our_layer(recorded.image), recorded.name, told, inputs.context)
    return inputs.varied(recorded.pin(own)).tree(name)


def _table(recorded: Recorded, inputs: Inputs, notes: list[str]) -> bytes | None:
    if recorded.table is None:
        return None
    baked, origins, sources = parse_table(recorded.table, "the baked table"), recorded.document("moe-origins.json"), []
    for described in recorded.listed("tables"):
        if "sha256" in described:
            git = described.get("git") or next(
                (pin.git for pin in inputs.manifest.tables if pin.sha256 == described["sha256"]), None
            )
            pins = [
                TablePin(
                    described["name"],
                    None,
                    git or inputs.manifest.pins["aiter"].git,
                    described["commit"],
                    described["path"],
                    described["sha256"],
                )
            ]
        else:
            pins = [
                pin
                for pin in inputs.manifest.tables
                if pin.file and load_table(pin, inputs.context).describe() == described
            ]
        sources.append(load_table(pins[0], inputs.context).table if pins else None)
        notes += (
            []
            if pins
            else [
                f"rows of {described['name']} are taken as the image holds them: that table is not public, and not in this workspace"
            ]
        )
    rows = [
        {
            **(source.rows[origin["row"] - 1] if (source := sources[origin["table"]]) else row).cells,
            "gfx": str(recorded.label("gpu")),
        }
        for row, origin in zip(baked.rows, origins["rows"], strict=True)
    ]
    return write_table(rows, baked.columns)


def rebuild_layer(recorded: Recorded, inputs: Inputs, notes: list[str]) -> bytes:
    """The layer's tar."""
    try:
        survey = Survey.from_json(recorded.document("contents.json")["survey"])
        patched: dict[str, PatchedTree] = {}
        for entry in recorded.listed("patches"):
            name, text = entry["upstream"], recorded.patch_text(entry)
            if text is None or sha256(text) != entry["sha256"]:
                raise CheckFailed(f"the layer's {entry['name']} is not the patch that the labels name")
            tree = patched.get(name) or PatchedTree(_source(recorded, name, survey, inputs))
            patch = parse_patch(text, Path(entry["name"]), entry.get("strip"))
            patched[name] = tree.with_patch(replace(patch, had_crlf=True))  # the record has plain line endings
        origins = recorded.document("moe-origins.json") or None
        profiles, table = recorded.document("profiles.json")["profiles"], _table(recorded, inputs, notes)
        scripts = scripts_of(recorded.scripts_version, recorded.files)
        empties_caches = "empties_caches" in recorded.document("contents.json")
        contents = Contents(patched, profiles, table, origins, scripts, empties_caches)
        return write_tar(layer_entries(contents, survey))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise CheckFailed(f"the layer's record does not fit its content: {error!r}") from error


def files_that_differ(recorded: Recorded, rebuilt: bytes) -> list[str]:
    with tarfile.open(fileobj=io.BytesIO(rebuilt)) as archive:
        ours, theirs = files_in(archive), recorded.files
    return sorted(path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path))
