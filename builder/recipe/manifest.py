"""A recipe, as the stages see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from builder.recipe.accept import Accept
from builder.recipe.evaluation import Evaluation
from builder.recipe.gpu_models import GPU_MODELS, GpuModel, gpu_named
from builder.recipe.quantize_section import QuantizeSettings
from builder.recipe.upstreams import MOE_KIND, Upstream
from builder.runners.server.benchmark_switches import faking_variables, refuse_switches, switches_in
from builder.runners.server.profile import Profile
from builder.support.errors import BadInput
from builder.support.suggest import did_you_mean

GATED_DEPTH = 4
CHAT_CHECK = "chat"  # the one check on a server that a recipe may skip: a base model has no chat template


@dataclass(frozen=True)
class Pin:
    """Which source of an upstream is meant: a commit, a ref or a release, a folder, or an image's."""

    upstream: Upstream
    git: str
    commit: str | None = None
    ref: str | None = None
    release: str | None = None
    path: Path | None = None
    image: str | None = None
    from_base: bool = False
    version: str | None = None  # for patch ranges, where nothing else tells

    def in_base(self) -> "Pin":
        """Whatever the base image holds of this upstream."""
        return Pin(self.upstream, self.git, from_base=True)

    @property
    def git_ref(self) -> str | None:
        return self.ref or (f"v{self.release}" if self.release else None)

    @property
    def is_remote(self) -> bool:
        return not (self.path or self.image or self.from_base)

    @property
    def is_upstreams_own(self) -> bool:
        """Whether it comes from upstream's public repository, and not from a fork, a folder or an image."""
        return self.is_remote and self.git.removesuffix(".git") == self.upstream.git.removesuffix(".git")

    @property
    def label(self) -> str:
        if self.from_base:
            return "from the base image"
        if self.image:
            return f"image:{self.image}"
        return str(self.path or self.release or self.ref or str(self.commit)[:12])


@dataclass(frozen=True)
class SeriesChoice:
    folder: Path
    skip: tuple[str, ...] = ()


@dataclass(frozen=True)
class MoeShape:
    """The model's MoE layer before it is split over GPUs."""

    model_dim: int
    inter_dim: int
    experts: int
    topk: int
    quant: str
    fused_shared_experts: int = 0
    activation: str = "Silu"
    dtype: str = "bfloat16"
    pad_to: int | None = None  # sglang rounds each GPU's part of inter_dim up to a multiple of this

    def inter_dim_on(self, profile: "Profile") -> int:
        part = self.inter_dim // (profile.tp // profile.ep)
        step = self.pad_to or 1
        return -(-part // step) * step


@dataclass(frozen=True)
class TablePin:
    """A tuned table: the workspace's `file`, or `path` at a commit of `git` with a known hash."""

    name: str
    file: Path | None = None
    git: str | None = None
    commit: str | None = None
    path: str | None = None
    sha256: str | None = None
    drop_tags: tuple[str, ...] = ()
    drop_rows: tuple[str, ...] = ()  # kinds of problem that leave a row out instead of failing the build
    kind: str | None = MOE_KIND  # None: the table itself says
    rebuild: bool = False  # a compiled module that lacks a row's kernel is removed, and aiter compiles it again


@dataclass(frozen=True)
class Limits:
    """What the gate holds a server to."""

    long_context_words: int = 8000
    # Upstream measured 9.8 ms between tokens at depth 3, and 963 ms with the kernel broken at depth 4.
    max_step_seconds: float = 0.25
    soak_seconds: float = 180
    soak_clients: int = 16
    # The share of steps that accept four drafts. GLM-5.2 has 8.3% on GSM8K (vllm-project/recipes PR 561).
    deep_acceptance: float = 0.02


@dataclass(frozen=True)
class Manifest:
    name: str
    path: Path
    parents: tuple[Path, ...]
    model: str
    gpu: str
    compute_units: int
    pins: Mapping[str, Pin]
    series: Mapping[str, SeriesChoice]
    proofs: Path
    base: str
    package_paths: Mapping[str, str]
    source_base: str | None
    source_packages: tuple[str, ...]
    env: Mapping[str, str]
    profiles: Mapping[str, Profile]
    moe_shape: MoeShape | None
    tables: tuple[TablePin, ...]
    required_tokens: Mapping[str, tuple[int, ...]]
    smoke_skip: tuple[str, ...] = ()  # checks of what this model does not use
    log_signatures: tuple[Path, ...] = ()
    limits: Limits = field(default_factory=Limits)
    accept: Accept = field(default_factory=Accept)
    gpu_checks: Path | None = None  # the workspace's folder of them
    sections: Mapping[str, Any] = field(default_factory=dict)  # the settings of content kinds, by the kind's name
    overlays: frozenset[str] = frozenset()  # the upstreams with `overlay = true`
    evaluation: Evaluation | None = None
    quantize: QuantizeSettings | None = None
    weights: Mapping[str, str] = field(default_factory=dict)  # by a model's name, the hash of its files
    gpu_name: str | None = None  # as the manifest has it: a model, or the architecture

    @property
    def gpu_model(self) -> GpuModel:
        return GPU_MODELS[self.gpu_name or self.gpu]

    def on_gpu(self, name: str) -> "Manifest":
        """The same, for a GPU that the command line names."""
        gpu = gpu_named(name, "--gpu")
        if name.lower() == self.gpu:
            return self
        return replace(self, gpu=gpu.architecture, gpu_name=name.lower(), compute_units=gpu.compute_units)

    @property
    def weights_sha256(self) -> str | None:
        return self.weights.get(self.model)

    def is_overlaid(self, upstream: str) -> bool:
        pin = self.pins[upstream]
        return bool(pin.path) or (upstream in self.overlays and not pin.from_base)

    @property
    def patched_packages(self) -> list[str]:
        """The installed packages that have a series, by import name."""
        return [name for name in self.series if name not in self.pins]


class ServingRecipe(Protocol):
    """What a manifest, and the record in an image, both say of how a model is served."""

    @property
    def name(self) -> str: ...

    @property
    def gpu(self) -> str: ...

    @property
    def profiles(self) -> Mapping[str, Profile]: ...


def _file_of(manifest: ServingRecipe) -> object:
    return manifest.path if isinstance(manifest, Manifest) else "the image"


def default_profile(manifest: ServingRecipe) -> Profile:
    if not manifest.profiles:
        raise BadInput(f"{_file_of(manifest)} has no serve profile", hint="add one under [profiles]")
    return min(manifest.profiles.values(), key=lambda profile: profile.speculation is None)


def profiles_named(manifest: ServingRecipe, names: Sequence[str]) -> list[Profile]:
    for name in names:
        if name not in manifest.profiles:
            raise BadInput(f"{_file_of(manifest)} has no profile {name!r}", hint=did_you_mean(name, manifest.profiles))
    return [manifest.profiles[name] for name in names]


def refuse_in_recipe(manifest: Manifest) -> None:
    refuse_switches(faking_variables(manifest.env), f"{manifest.path}: [env]")
    for profile in manifest.profiles.values():
        refuse_switches(switches_in(profile), f"{manifest.path}: the profile {profile.name}")
