"""What differs between two images, from their configs and dayzero's layer alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from builder.image.config_label import settings_of
from builder.image.contents.image_recipe import recipe_in, sound_record
from builder.image.labels import BASE_DIGEST_LABEL, foreign_labels
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import REQUIREMENTS_LABEL
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.recipe.accept import shape_text
from builder.recipe.upstreams import UPSTREAMS
from builder.support.context import Context
from builder.support.json_records import JsonRecord
from builder.support.secrets import holds_a_secret, is_secret, secret_flag_in

_MAY_HOLD_SECRETS = ("environment", "profiles", "config", "labels")
_FIRST_SECTIONS = ("base", "recipe", "pins", "patches", "tables", "rows", "environment")


def _sections(recorded: ImageRecord, with_layer: bool) -> dict[str, Mapping[str, Any]]:
    image = recorded.image
    pins = (f"{name}.{part}" for name in UPSTREAMS for part in ("release", "commit", "git", "from"))
    sections: dict[str, Mapping[str, Any]] = {
        "base": {"digest": image.labels.get(BASE_DIGEST_LABEL) if recorded.label("kind") else image.digest},
        "recipe": {name: recorded.label(name) for name in ("kind", "method", "model", "gpu")},
        "pins": {name: recorded.label(name) for name in pins},
    }
    with sound_record(recorded):
        for kind, record in recipe_in(recorded):
            sections |= {
                name: own for name, own in kind.identity(record).items() if with_layer or name in kind.in_labels
            }
    config = {name: value for name, value in settings_of(image).items() if name not in ("Env", "Labels")}
    return sections | {
        "environment": image.environment,
        "config": config,
        "labels": foreign_labels(image),
        "gate": _gate(recorded),
    }


def _gate(recorded: ImageRecord) -> dict[str, Any]:
    if REQUIREMENTS_LABEL not in recorded.image.labels:
        return {}
    requirements = requirements_of(recorded)
    accepted = {f"accept {shape_text(entry.what)}": entry.reason for entry in requirements.accept.entries}
    signatures = {f"signature {each.name}": each.pattern.pattern for each in requirements.signatures}
    floors = {f"floor {floor.task} {floor.metric or ''}".strip(): floor.least for floor in requirements.accuracy}
    return {**vars(requirements.limits), **floors, "skip": list(requirements.smoke_skip), **signatures, **accepted}


def _hidden(name: str, value: Any) -> Any:
    """A base, or an image of an earlier dayzero, may hold a secret."""
    if isinstance(value, dict):
        return {inner: _hidden(inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return "(hidden)" if secret_flag_in(list(map(str, value))) or holds_a_secret(str(value)) else value
    return "(hidden)" if isinstance(value, str) and is_secret(name, value) else value


def differences(old: ImageRecord, new: ImageRecord) -> dict[str, list[dict[str, Any]]]:
    """For each section that differs: each name with its value in A and in B, None where it is absent."""
    before, after = (_sections(each, old.has_layer and new.has_layer) for each in (old, new))
    found: dict[str, list[dict[str, Any]]] = {}
    for section in dict.fromkeys([*_FIRST_SECTIONS, *before, *after]):
        in_a = before.get(section, {})
        in_b = after.get(section, {})
        for name in dict.fromkeys([*in_a, *in_b]):
            a = in_a.get(name)
            b = in_b.get(name)
            if a != b:
                shown = (_hidden(name, value) if section in _MAY_HOLD_SECRETS else value for value in (a, b))
                found.setdefault(section, []).append({"name": name, "a": next(shown), "b": next(shown)})
    return found


@dataclass(frozen=True)
class ImageDiff(JsonRecord):
    a: str  # the digests
    b: str
    differences: dict[str, list[dict[str, Any]]]
    not_compared: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"digest": self.b, **super().to_json()}


def diff(a: str, b: str, *, context: Context | None = None) -> ImageDiff:
    """What differs between two images. No base layer is read."""
    context = context or Context.from_environment()
    old, new = (ImageRecord(open_image(parse_reference(name), context), name) for name in (a, b))
    unread = [] if old.has_layer and new.has_layer else ["rows", "profiles"]
    return ImageDiff(old.image.digest, new.image.digest, differences(old, new), unread)
