"""The label that holds hashes of an image's config, so that a later edit of it shows without the base at hand."""

from typing import Any

from builder.oci.model import Image
from builder.support.files import canonical_json, content_key

CONFIG_LABEL = "dayzero.config"
# Those that change what a container does.
SETTINGS = (
    *("Entrypoint", "Cmd", "Env", "User", "WorkingDir", "Volumes", "ExposedPorts", "StopSignal"),
    *("Healthcheck", "Shell", "OnBuild", "Labels"),
)


def settings_of(image: Image) -> dict[str, Any]:
    """Without the empty ones, which tools that copy an image spell in different ways."""
    labels = {name: value for name, value in image.labels.items() if name != CONFIG_LABEL}
    settings = {**image.settings, "Labels": labels}
    return {name: settings[name] for name in SETTINGS if settings.get(name)}


def config_hashes(image: Image) -> dict[str, str]:
    return {name: content_key(value)[:32] for name, value in settings_of(image).items()}


def config_label(image: Image) -> dict[str, str]:
    return {CONFIG_LABEL: canonical_json(config_hashes(image)).decode()}
