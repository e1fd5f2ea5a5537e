"""Holding an image's lower layers and its config against those of its base."""

import base64
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from builder.image.config_label import SETTINGS, config_hashes, settings_of
from builder.image.labels import BASE_DIGEST_LABEL, foreign_labels
from builder.image.recorded import ImageRecord
from builder.oci.model import Image, digest_of, empty_image
from builder.oci.reference import DIGEST, RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.recipe.manifest import Manifest
from builder.release.attached import PROVENANCE_TYPE, Evidence
from builder.support.context import Context
from builder.support.errors import CheckFailed, DayzeroError
from builder.support.files import hex_of
from builder.support.verdicts import Check, judged

_DAMAGE = (LookupError, TypeError, ValueError)
_TABLE_LISTS = "AITER_CONFIG_"  # where the base sets such a variable, a build adds our table to it


class BaseDocuments(NamedTuple):
    """Each is checked against its digest, wherever it came from."""

    manifest: bytes | None = None
    config: bytes | None = None


def _documents_in(evidence: Iterable[Evidence]) -> dict[str, bytes]:
    documents = {}
    for each in evidence:
        if each.artifact_type == PROVENANCE_TYPE:
            with suppress(*_DAMAGE):
                for entry in each.document["predicate"]["buildDefinition"]["resolvedDependencies"]:
                    if "content" in entry:
                        data = base64.b64decode(entry["content"])
                        documents[digest_of(data)] = data
    return documents


def base_at_hand(recorded: ImageRecord, evidence: Iterable[Evidence], context: Context) -> BaseDocuments:
    """From the provenance, the cache or a mirror."""
    documents = _documents_in(evidence)

    def find(digest: str | None) -> bytes | None:
        if digest is None or not DIGEST.fullmatch(digest):
            return None
        pinned = context.find_pinned(hex_of(digest))
        return pinned.read_bytes() if pinned else documents.get(digest)

    manifest = find(recorded.image.labels.get(BASE_DIGEST_LABEL))
    with suppress(*_DAMAGE):
        return BaseDocuments(manifest, find(json.loads(manifest or b"")["config"]["digest"]))
    return BaseDocuments()


def find_base(
    recorded: ImageRecord, evidence: Iterable[Evidence], manifest: Manifest, context: Context
) -> BaseDocuments:
    """What is at hand, or else what is there under its digest where the recipe keeps its own base."""
    found = base_at_hand(recorded, evidence, context)
    digest = recorded.image.labels.get(BASE_DIGEST_LABEL, "")
    if found.config or not recorded.has_layer or not DIGEST.fullmatch(digest):
        return found
    with suppress(DayzeroError):  # the checks then say that they did not run
        reference = parse_reference(manifest.base)
        base = open_image(reference.pinned(digest) if isinstance(reference, RegistryReference) else reference, context)
        if base.digest == digest:
            return BaseDocuments(base.manifest_bytes, base.config_bytes)
    return found


def check_base(recorded: ImageRecord, base: BaseDocuments) -> Check:
    if base.manifest is None:
        return Check("base", "not-run", "its base's manifest is out of reach; publish from the machine that built it")
    try:
        is_same = (
            json.loads(base.manifest).get("layers") == recorded.image.manifest["layers"][: recorded.base_layer_count]
        )
    except CheckFailed as error:
        return Check("base", "fail", error.message)
    return judged("base", is_same, f"the layers below ours must be those of {digest_of(base.manifest)}")


def _unlike_the_base(image: Image, base: Image) -> list[str]:
    """The settings that no build changes in that way."""
    own = settings_of(image)
    inherited = settings_of(base)
    changed = [name for name in SETTINGS if name not in ("Env", "Labels") and own.get(name) != inherited.get(name)]
    if base.environment.keys() - image.environment.keys():
        changed.append("Env")
    if foreign_labels(image) != foreign_labels(base):
        changed.append("Labels")
    return changed


def _unexplained_variables(image: Image, base: Image, recipe_env: Mapping[str, str]) -> list[str]:
    expected = {**base.environment, **recipe_env}
    unexplained = []
    for name, value in image.environment.items():
        is_longer_list = name.startswith(_TABLE_LISTS) and name in expected and value.startswith(f"{expected[name]}:")
        if value != expected.get(name) and not is_longer_list:
            unexplained.append(name)
    return unexplained


def check_config(recorded: ImageRecord, documents: BaseDocuments, recipe_env: Mapping[str, str]) -> Check:
    """`recipe_env` matters only for an image of an earlier dayzero, which has no hashes of its config."""
    if not recorded.has_layer:
        return Check("config", "not-run", "the engine writes the config of a source build, so it cannot be checked")
    image = recorded.image
    base = None
    if BASE_DIGEST_LABEL not in image.labels:
        base = empty_image()
    elif documents.manifest and documents.config:
        base = Image(documents.manifest, documents.config)
    try:
        stated = recorded.config_hashes
    except CheckFailed as error:
        return Check("config", "fail", error.message)
    changed = set(_unlike_the_base(image, base)) if base else set()
    if stated is not None:
        found = config_hashes(image)
        changed |= {name for name in SETTINGS if stated.get(name) != found.get(name)}
    if changed:
        return Check("config", "fail", f"its {', '.join(sorted(changed))} changed after the build")
    if stated is not None:
        return Check("config", "pass", "its entrypoint, variables, labels and other settings are as they were built")
    if base is None:
        return Check("config", "not-run", "it records no hashes of its config, and its base's config is out of reach")
    if unexplained := _unexplained_variables(image, base, recipe_env):
        detail = f"it sets {', '.join(unexplained)}, unlike its base and this recipe; verify it with its own recipe"
        return Check("config", "not-run", detail)
    return Check("config", "pass", "it is the base's, with the recipe's variables")
