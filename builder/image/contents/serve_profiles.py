"""The profiles, as the arguments that /dayzero/serve gives sglang."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.image.contents.kind import BuildInputs, ContentKind, Identity
from builder.image.layer_files import CONTENTS_FORMAT, ContentItem, own_file
from builder.image.recorded import ImageRecord
from builder.recipe.manifest import Manifest
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import profile_from
from builder.support.files import readable_json


def profiles_of(manifest: Manifest) -> dict[str, Any]:
    return {
        name: {"args": profile.server_args(manifest.model), "env": dict(profile.env), "gpus": profile.gpus}
        for name, profile in manifest.profiles.items()
    }


def profiles_item(profiles: Mapping[str, Any]) -> ContentItem:
    return ContentItem(
        files=[own_file("profiles.json", readable_json({"format": CONTENTS_FORMAT, "profiles": profiles}))]
    )


class ServeProfiles(ContentKind[dict[str, Any]]):
    def item(self, build_inputs: BuildInputs) -> ContentItem:
        return profiles_item(profiles_of(build_inputs.inputs.manifest))

    def read(self, recorded: ImageRecord) -> dict[str, Any] | None:
        return recorded.document("profiles.json").get("profiles")

    def remake(self, record: dict[str, Any], recorded: ImageRecord, inputs: Inputs, notes: list[str]) -> ContentItem:
        return profiles_item(record)

    def identity(self, record: dict[str, Any]) -> Identity:
        return {"profiles": dict(record)}

    def restore(self, record: dict[str, Any], manifest: Manifest, folder: Path) -> Manifest:
        return replace(manifest, profiles={name: profile_from(name, entry) for name, entry in record.items()})
