"""What a release of an image must show. A build records it in a label, so no choice of flags can lower the bar."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from builder.image.requirements.accuracy import AccuracyFloor, floors_of
from builder.image.requirements.servers import gate_servers_for, own_depth, server_id
from builder.image.requirements.settings import GateSettings
from builder.image.requirements.signatures import (
    Signature,
    SignatureEntry,
    load_signatures,
    read_signatures,
    signature_from,
)
from builder.proofs.gpu_checks import own_checks_of
from builder.recipe.accept import SECRET, Accept, accept_from, shape_text
from builder.recipe.kernels_section import bakes_kernels
from builder.recipe.manifest import CHAT_CHECK, Limits, Manifest
from builder.recipe.shipped import check_files
from builder.runners.server.profile import Profile
from builder.support.errors import BadInput
from builder.support.files import canonical_json, content_key
from builder.support.formats import as_stored
from builder.support.suggest import did_you_mean

REQUIREMENTS_FORMAT = 1
REQUIREMENTS_LABEL = "dayzero.needs"
# Raised when a check that keeps its name comes to see more. Reports without an edition are of the first.
GATE_EDITION = 3
BAKED_KERNELS_CHECK = "baked-kernels"
COMPILED_KERNEL = "compiled-kernel"  # the kind of finding that this check makes
AUDIT_KINDS = (
    *("quant-prefix", "cuda-only-kernel", "moe-untuned", "unknown-architecture"),
    *("launch-args", "start-up", "memory", "gemm-untuned", "cuda-only-import", "skipped-weights"),
    *("triton-kernel", COMPILED_KERNEL),
    *("compiled-code", "replaces-rocm", SECRET),  # these are the build's
)
_IF_ANY = ("own_checks", "accuracy", "weights_sha256", "bakes_kernels")


class OwnCheck(Struct, frozen=True):
    """A check of the workspace's own, which the image holds."""

    sha256: str
    needs_gpu: bool


def quick_checks(skip: Sequence[str], has_keys: bool, own: Iterable[str] = ()) -> list[str]:
    by_file = sorted({*check_files(None), *own} - set(skip))
    return ["gpu", "patched-files", *by_file, *(["tuned-rows"] if has_keys else [])]


def checks_for(
    profiles: Iterable[Profile], accept: Accept, skip: Sequence[str], has_keys: bool, own: Iterable[str] = ()
) -> tuple[str, ...]:
    served = [
        f"{server_id(profile.name, planned.depth)}/{kind}"
        for profile in profiles
        if not profile.on_cpu
        for planned in gate_servers_for(profile, accept)
        for kind in planned.checks
        if not (kind == CHAT_CHECK and kind in skip)
    ]
    return (*quick_checks(skip, has_keys, own), *served)


def _short_hash(value: object) -> str:
    return content_key(value)[:16]


def _signature_hash(signature: Signature) -> str:
    return _short_hash([signature.pattern.pattern, signature.ended_by and signature.ended_by.pattern])


class _Label(Struct):
    name: str
    model: str
    gpu: str
    compute_units: int
    profiles: list[Profile]
    checks: tuple[str, ...]
    smoke_skip: tuple[str, ...]
    keys: tuple[tuple[str, ...], ...]
    lookup_rules: str | None
    limits: Limits
    signatures: list[SignatureEntry]
    accept: dict[str, Any]
    edition: int
    own_checks: dict[str, OwnCheck] = msgspec.field(default_factory=dict)
    accuracy: tuple[AccuracyFloor, ...] = ()
    weights_sha256: str | None = None
    bakes_kernels: bool = False


@dataclass(frozen=True)
class ReleaseRequirements:
    name: str  # of the manifest
    model: str
    gpu: str
    compute_units: int
    profiles: Mapping[str, Profile]
    checks: tuple[str, ...]  # the id of each that must pass
    smoke_skip: tuple[str, ...] = ()
    keys: tuple[tuple[str, ...], ...] = ()  # the MoE keys that must have tuned rows
    lookup_rules: str | None = None  # by which the keys were rounded: "read" or "assumed"
    limits: Limits = field(default_factory=Limits)
    signatures: tuple[Signature, ...] = ()  # the recipe's own
    accept: Accept = field(default_factory=Accept)
    edition: int = GATE_EDITION
    is_derived: bool = False  # the image is too old to state it
    own_checks: Mapping[str, OwnCheck] = field(default_factory=dict)
    accuracy: tuple[AccuracyFloor, ...] = ()
    weights_sha256: str | None = None  # of the model's files, where the recipe pins them
    bakes_kernels: bool = False

    @property
    def gated_profiles(self) -> list[Profile]:
        """Those for the GPU. The ones that speculate come first, since they are likelier to fail."""
        on_gpu = [profile for profile in self.profiles.values() if not profile.on_cpu]
        return sorted(on_gpu, key=lambda profile: profile.speculation is None)

    @property
    def all_signatures(self) -> list[Signature]:
        return [*load_signatures(), *self.signatures]

    @property
    def gate_settings(self) -> GateSettings:
        setup = {"model": self.model, "gpu": self.gpu}
        if not self.is_derived:
            setup["count of compute units"] = str(self.compute_units)
        for name, profile in self.profiles.items():
            setup[f"profile {name}"] = _short_hash([profile.server_args(""), dict(profile.env)])
        for name in {*check_files(None), *self.own_checks} - set(self.smoke_skip):
            setup[f"check {name}"] = self.own_checks[name].sha256[:16] if name in self.own_checks else "the shipped one"
        return GateSettings(
            setup,
            {"edition": self.edition, **vars(self.limits)},
            frozenset(map(_short_hash, self.keys)),
            frozenset(_signature_hash(signature) for signature in self.signatures if not signature.note),
            frozenset(shape_text(entry.what) for entry in self.accept.entries),
        )

    def shortfalls_of(self, run: GateSettings) -> list[str]:
        """Why a run of this strength does not qualify for a release."""
        own = self.gate_settings
        unknown = [name for name in run.setup if name.startswith("profile ") and name not in own.setup]
        return [*(f"the image has no {name}" for name in unknown), *run.shortfalls(own)]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": REQUIREMENTS_FORMAT,
            **{name: value for name, value in vars(self).items() if name not in ("is_derived", *_IF_ANY)},
            **{name: msgspec.to_builtins(value) for name in _IF_ANY if (value := getattr(self, name))},
            "profiles": [asdict(profile) for profile in self.profiles.values()],
            "limits": vars(self.limits),
            "signatures": [signature.to_json() for signature in self.signatures],
            "accept": self.accept.to_json(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ReleaseRequirements":
        stored = as_stored(data, _Label, REQUIREMENTS_LABEL, "build the image again")
        read: dict[str, Any] = {
            "profiles": {profile.name: profile for profile in stored.profiles},
            "signatures": tuple(signature_from(entry, REQUIREMENTS_LABEL) for entry in stored.signatures),
            "accept": accept_from(stored.accept, Path(REQUIREMENTS_LABEL)),
        }
        return cls(**msgspec.structs.asdict(stored) | read)


def requirements_of_recipe(
    manifest: Manifest, keys: Sequence[tuple[str, ...]], lookup_rules: str | None
) -> ReleaseRequirements:
    check_accepted_kinds(manifest)
    own = {name: OwnCheck(check.sha256, check.needs_gpu) for name, check in own_checks_of(manifest).items()}
    checks = checks_for(manifest.profiles.values(), manifest.accept, manifest.smoke_skip, bool(keys), own)
    if bakes_kernels(manifest.sections):
        on_gpu = [profile for profile in manifest.profiles.values() if not profile.on_cpu]
        checks += tuple(f"{server_id(each.name, own_depth(each))}/{BAKED_KERNELS_CHECK}" for each in on_gpu)
    return ReleaseRequirements(
        manifest.name,
        manifest.model,
        manifest.gpu,
        manifest.compute_units,
        manifest.profiles,
        checks,
        manifest.smoke_skip,
        tuple(keys),
        lookup_rules if keys else None,
        manifest.limits,
        tuple(read_signatures(manifest.log_signatures)),
        manifest.accept,
        own_checks=own,
        accuracy=floors_of(manifest),
        weights_sha256=manifest.weights_sha256,
        bakes_kernels=bakes_kernels(manifest.sections),
    )


def check_accepted_kinds(manifest: Manifest) -> None:
    """A misspelt kind would accept nothing, and that would show only on the GPU."""
    if any(entry.kind == "sampling-ignored" for entry in manifest.accept.findings):
        raise BadInput(
            f"{manifest.path}: accept.findings has the kind 'sampling-ignored', which the gate fails all the same",
            hint="remove the entry, and fix the profile as `dayzero audit` says",
        )
    if any(entry.kind == SECRET and not entry.match for entry in manifest.accept.findings):
        raise BadInput(
            f"{manifest.path}: accept.findings has the kind {SECRET!r} with no file",
            hint="name one file in each entry, with `match`",
        )
    if manifest.accept.findings:
        known = [*AUDIT_KINDS, *(signature.name for signature in load_signatures(manifest.log_signatures))]
        for entry in (entry for entry in manifest.accept.findings if entry.kind not in known):
            raise BadInput(
                f"{manifest.path}: accept.findings has the kind {entry.kind!r}, which no audit or log signature has",
                hint=did_you_mean(entry.kind, known),
            )


def label_of(requirements: ReleaseRequirements) -> dict[str, str]:
    return {REQUIREMENTS_LABEL: canonical_json(requirements.to_json()).decode()}
