"""Finding the image that holds a release, among the repositories where upstream publishes them."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.registry import RegistryStore
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.toml_files import read_toml
from builder.support.context import Context
from builder.support.errors import BadInput, NotFound, Unavailable

_REPOSITORIES = ("lmsysorg/sglang", "lmsysorg/sglang-rocm", "rocm/sgl-dev")
_TAG = re.compile(r"v(?P<release>[\w.]+)-rocm(?P<rocm>\d+)-(?P<gpu>mi\w+)(?P<date>-20\d{6})?")


def _published(own: RegistryReference, context: Context) -> list[RegistryReference]:
    """In the base's own registry, so that a mirror is asked in place of the public one."""
    found = []
    for repository in dict.fromkeys((own.repository, *_REPOSITORIES)):
        place = replace(own, repository=repository, tag=None, digest=None)
        with suppress(*(() if repository == own.repository else (Unavailable,))):
            found += [replace(place, tag=tag) for tag in RegistryStore(place, context).list_tags()]
    return found


def find_base(base: str, release: str, context: Context) -> str | None:
    """For the same GPU, and the same ROCm if there is one. None if `base` is not named as upstream names them."""
    own = parse_reference(base)
    if not isinstance(own, RegistryReference) or not (now := _TAG.fullmatch(own.tag or "")):
        return None
    tags = {each: tag for each in _published(own, context) if (tag := _TAG.fullmatch(each.tag or ""))}
    fitting = [each for each, tag in tags.items() if (tag["release"], tag["gpu"]) == (release, now["gpu"])]
    fitting.sort(
        key=lambda each: (tags[each]["rocm"] == now["rocm"], tags[each]["rocm"], tags[each]["date"] or ""), reverse=True
    )
    prefix = base.partition("@")[0].rpartition(":")[0].removesuffix(own.repository)
    names = {each: f"{prefix}{each.repository}:{each.tag}" for each in fitting}
    if releases := [each for each in fitting if not tags[each]["date"]]:
        return names[releases[0]]
    # A nightly is named for the last release, and holds that day's main.
    nightlies = [
        f"or move to a nightly, which is later than the release: --sglang image:{names[each]}" for each in fitting[:1]
    ]
    raise NotFound(
        f"there is no base image of sglang {release} for {now['gpu']} yet",
        details=[f"looked in {', '.join(dict.fromkeys((own.repository, *_REPOSITORIES)))}"],
        hint="; ".join(["lay it over the present base with --overlay, or name one with --base", *nightlies]),
    )


def _with_the_latest_rocm(tag: str, manifest: Manifest) -> str:
    """That of the workspace's recipe on the latest release up to this one, since upstream drops the older ROCms."""
    if not (wanted := _TAG.fullmatch(tag)):
        return tag
    known = {}
    for file in sorted(manifest.path.parent.glob("*.toml")):
        with suppress(BadInput, InvalidVersion, KeyError, TypeError):
            if other := _TAG.fullmatch(str(read_toml(file)["base"]["image"]).partition("@")[0].rpartition(":")[2]):
                known[Version(other["release"])] = other["rocm"]
    earlier = [
        each for each in known if Version(str(manifest.pins["sglang"].release)) < each <= Version(wanted["release"])
    ]
    return tag.replace(f"rocm{wanted['rocm']}-", f"rocm{known[max(earlier)]}-") if earlier else tag


def base_for(manifest: Manifest, pin: Pin | None, notes: list[str]) -> str | None:
    """A guess, for when no registry answers. Release images carry the release in their tag; a nightly's date cannot be guessed."""
    old = manifest.pins["sglang"]
    if pin is None or pin == old:
        return None
    name, _, tag = manifest.base.partition("@")[0].rpartition(":")
    release = re.compile(rf"(?<![\d.]){re.escape(old.release or '')}(?![\d.])")
    if (
        old.release
        and pin.release
        and release.search(tag)
        and not re.search(r"20\d{6}", tag)
        and not tag.startswith("/")
    ):
        return f"{name}:{_with_the_latest_rocm(release.sub(pin.release, tag), manifest)}"
    notes.append(
        f"the base is still {manifest.base}; a layer needs one that holds sglang {pin.label}, so set base.image or pass --base"
    )
    return None


class NewBase(NamedTuple):
    image: str
    is_a_guess: bool


def base_of_the_release(manifest: Manifest, pin: Pin | None, context: Context, notes: list[str]) -> NewBase | None:
    """`manifest` is still at the old pin. Raises NotFound if the registry has none yet."""
    if pin and pin.release and pin.release != manifest.pins["sglang"].release:
        try:
            if found := find_base(manifest.base, pin.release, context):
                return NewBase(found, is_a_guess=False)
        except Unavailable as error:
            if isinstance(error, NotFound):
                raise
            notes.append(
                f"the tags of the base were not listed, so whether the release has one is not known: {error.message}"
            )
    guess = base_for(manifest, pin, notes)
    return NewBase(guess, is_a_guess=True) if guess else None
