"""The certificate authorities to trust: the usual ones, and those that Docker and Podman keep for a registry."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from builder.support.cache import Cache
from builder.support.errors import BadInput
from builder.support.files import MB, decode_text, read_limited, sha256

_CERTS_D = ("~/.config/containers/certs.d", "/etc/containers/certs.d", "/etc/docker/certs.d")


def _certificates_in(path: Path) -> str:
    if path.is_dir():  # as `openssl rehash` names them
        return "\n".join(map(_certificates_in, sorted(path.glob("*.[0-9]"))))
    text = decode_text(read_limited(path, 16 * MB))
    if "CERTIFICATE-----" not in text:
        raise BadInput(f"{path} holds no certificate", hint="save the authority's certificate there, in PEM form")
    return text


@lru_cache  # every HTTPS request asks, those that `bench` times included
def _checked(name: str) -> Path:
    if not os.path.isdir(name):
        _certificates_in(Path(name))
    return Path(name)


def named_bundle() -> Path | None:
    """What the environment puts in place of the usual authorities."""
    name = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return _checked(name) if name else None


def _kept_for(registry: str) -> list[Path]:
    files: list[Path] = []
    for folder in (Path(os.path.expanduser(parent), registry) for parent in _CERTS_D):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # /etc/docker may be root's alone
            files += sorted(file for file in folder.iterdir() if file.suffix == ".crt")
    return files


def bundle_for(registry: str, cache: Cache) -> Path | None:
    """One file of all that is trusted for a registry, or None where nothing private is set up.

    A registry's own authorities add to the others, since its token service and its storage may be public.
    """
    own = _kept_for(registry)
    named = named_bundle()
    if not own and not (named and named.is_dir()):
        return named
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    data = "\n".join(map(_certificates_in, [named or Path(DEFAULT_CA_BUNDLE_PATH), *own])).encode()
    return cache.find_blob(sha256(data)) or cache.add_blob(sha256(data), [data], "a bundle of certificates")
