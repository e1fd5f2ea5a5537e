"""Reading from an image what its release must show."""

import io
import json
import tarfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from builder.errors import BadInput, CheckFailed
from builder.gate.need import NEED_FORMAT, NEED_LABEL, Need, checks_for
from builder.image.contents import HOME
from builder.recipe.manifest import Profile, Speculation
from builder.recipe.upstreams import COMPUTE_UNITS
from builder.release.recorded import Recorded
from builder.support.files import MB

_NUMBERS = {"--tp-size": "tp", "--dp-size": "dp", "--ep-size": "ep"}
_SPECULATION = ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")
_DAMAGE = (BadInput, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SMALL_LAYER = 64 * MB
# An image without the label does not say whether its model uses the code that these check.
_NOT_DERIVED = ("kernel", "quant-lookup")


def need_of(recorded: Recorded) -> Need:
    """As its label states it; for an image from before that label, as its other labels and its profiles imply."""
    text = recorded.require_ours().image.labels.get(NEED_LABEL)
    try:
        if text is None:
            return _derived(recorded)
        if (data := json.loads(text))["format"] <= NEED_FORMAT:
            return Need.from_json(data)
    except _DAMAGE as error:
        what = "the record of the profiles" if text is None else f"the label {NEED_LABEL}"
        raise CheckFailed(f"{what} of {recorded.name} is damaged", hint="build and publish it again") from error
    raise BadInput(f"{recorded.name} was built by a later dayzero", hint="upgrade dayzero")


def _derived(recorded: Recorded) -> Need:
    names = list(filter(None, (recorded.label("profiles") or "").split(",")))  # in the manifest's order
    stored = _profiles_file(recorded)["profiles"] if names else {}
    profiles = {name: profile_from(name, stored[name]) for name in names}
    gpu = str(recorded.label("gpu"))
    return Need(
        str(recorded.label("manifest")),
        str(recorded.label("model")),
        gpu,
        COMPUTE_UNITS[gpu],
        profiles,
        checks_for(profiles.values(), _NOT_DERIVED, has_keys=False),
        _NOT_DERIVED,
        is_derived=True,
    )


def _profiles_file(recorded: Recorded) -> dict[str, Any]:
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


def profile_from(name: str, entry: Mapping[str, Any]) -> Profile:
    """The reverse of Profile.server_args."""
    words, numbers, speculation = list(entry["args"][2:]), {}, None
    for flag, field in _NUMBERS.items():
        if words[:1] == [flag]:
            numbers[field], words = int(words[1]), words[2:]
    if words[:8:2] == [f"--speculative-{word}" for word in _SPECULATION]:
        speculation, words = Speculation(int(words[3]), int(words[5]), int(words[7]), words[1]), words[8:]
    tp, dp, ep = (numbers.get(field, 1) for field in _NUMBERS.values())
    return Profile(name, tp, dp, ep, speculation, tuple(words), entry["env"])
