"""Reading from an image what its release must show."""

import io
import json
import tarfile
from contextlib import suppress
from typing import Any

from builder.image.layer_files import HOME
from builder.image.recorded import ImageRecord
from builder.image.requirements.record import REQUIREMENTS_FORMAT, REQUIREMENTS_LABEL, ReleaseRequirements, checks_for
from builder.recipe.accept import Accept
from builder.recipe.gpu_models import COMPUTE_UNITS
from builder.recipe.shipped import check_files
from builder.runners.server.profile import profile_from
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import MB

_DAMAGE = (BadInput, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SMALL_LAYER = 64 * MB
# An image that states no need is held to the first gate that did state one, and not to today's.
_DERIVED_EDITION = 2
_ADDED_SINCE = ("sampling", "chat")


def requirements_of(recorded: ImageRecord) -> ReleaseRequirements:
    """As its label states it; for an image from before that label, as its other labels and its profiles imply."""
    text = recorded.require_ours().image.labels.get(REQUIREMENTS_LABEL)
    try:
        if text is None:
            return _derived(recorded)
        if (data := json.loads(text))["format"] <= REQUIREMENTS_FORMAT:
            return ReleaseRequirements.from_json(data)
    except _DAMAGE as error:
        what = "the record of the profiles" if text is None else f"the label {REQUIREMENTS_LABEL}"
        raise CheckFailed(f"{what} of {recorded.name} is damaged", hint="build and publish it again") from error
    raise BadInput(f"{recorded.name} was built by a later dayzero", hint="upgrade dayzero")


def _derived(recorded: ImageRecord) -> ReleaseRequirements:
    names = list(filter(None, (recorded.label("profiles") or "").split(",")))  # in the manifest's order
    stored = _profiles_file(recorded)["profiles"] if names else {}
    profiles = {name: profile_from(name, stored[name]) for name in names}
    gpu = str(recorded.label("gpu"))
    skipped = tuple(check_files(None))  # such an image does not say whether its model uses the code that they check
    checks = checks_for(profiles.values(), Accept(), skipped, has_keys=False)
    return ReleaseRequirements(
        str(recorded.label("manifest")),
        str(recorded.label("model")),
        gpu,
        COMPUTE_UNITS[gpu],
        profiles,
        tuple(check for check in checks if check.rpartition("/")[2] not in _ADDED_SINCE),
        skipped,
        edition=_DERIVED_EDITION,
        is_derived=True,
    )


def _profiles_file(recorded: ImageRecord) -> dict[str, Any]:
    if recorded.has_layer:
        return recorded.document("profiles.json")
    # A source build copies /dayzero in a small layer near the top.
    for layer in (layer for layer in recorded.image.layers[::-1] if layer.size <= _SMALL_LAYER):
        data = io.BytesIO(b"".join(recorded.image.read_blob(layer)))
        with suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=data, mode="r|*") as archive:
            for member in archive:
                if member.name.lstrip("./") == f"{HOME[1:]}/profiles.json" and (file := archive.extractfile(member)):
                    return dict(json.loads(file.read(MB)))
    return {}
