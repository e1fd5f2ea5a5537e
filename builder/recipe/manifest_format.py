"""The keys of a manifest file. Each may be left out, since a parent may give it."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from builder.recipe.accept import AcceptSection
from builder.recipe.quantize_section import Scheme
from builder.support.formats import Count, CountOrZero, Line, Section, text

MANIFEST_FORMAT = 1
MAX_SOAK_SECONDS = 86_400
MAX_SOAK_CLIENTS = 1024

_Quant = Literal["mxfp4", "fp8-block", "fp8-channel", "fp8-tensor", "none"]
QUANT_KINDS = get_args(_Quant)
_Droppable = Literal[
    "unknown-kernel", "other-gpu", "failed", "inaccurate", "not-built", "unconfirmed", "duplicate", "unknown-column"
]
DROPPABLE_PROBLEMS = get_args(_Droppable)

_Commit = Annotated[str, text("a full 40-digit commit", r"[0-9a-fA-F]{40}")]
_Sha256 = Annotated[str, text("a 64-digit SHA-256", r"[0-9a-fA-F]{64}")]
_Git = Annotated[str, text("a git URL or folder", r"[^-\x00-\x1f][^\x00-\x1f]*")]
_Version = Annotated[str, text("a version such as 0.5.14", r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?")]
_Absolute = Annotated[str, text("an absolute path in the image", r"(/[^/\x00-\x1f]+)+/?")]
_Name = Annotated[str, text("a name of letters, digits, '.', '_' and '-'", r"[A-Za-z0-9][A-Za-z0-9._-]*")]
_Env = dict[
    Annotated[str, text("a variable's name", r"[A-Za-z_][A-Za-z0-9_]*")],
    Annotated[str, text("text on one line", r"[^\x00-\x1f]*")],
]


class _Upstream(Section):
    git: _Git | None = None
    commit: _Commit | None = None
    ref: Annotated[str, text("a tag or branch", r"[^-\s]\S*")] | None = None
    release: _Version | None = None
    path: Line | None = None
    image: Line | None = None
    from_base: bool | None = None
    overlay: bool | None = None
    version: _Version | None = None
    patches: Line | None = None
    skip_patches: list[Line | CountOrZero] | None = None


class _Base(Section):
    image: Line | None = None
    sglang_path: _Absolute | None = None
    aiter_path: _Absolute | None = None


class _SourceBuild(Section):
    base: Line | None = None
    packages: list[Line] | None = None


class _Speculation(Section):
    steps: Annotated[int, Meta(ge=0, le=64)] | None = None
    topk: Annotated[int, Meta(ge=1, le=64)] | None = None
    draft_tokens: Count | None = None
    algorithm: _Name | None = None


class _Profile(Section):
    tp: Count | None = None
    dp: Count | None = None
    ep: Count | None = None
    speculation: _Speculation | None = None
    args: list[Line] | None = None
    env: _Env | None = None


class _MoeTable(Section):
    file: Line | None = None
    git: _Git | None = None
    commit: _Commit | None = None
    path: Line | None = None
    sha256: _Sha256 | None = None
    drop_tags: list[Line] | None = None
    drop_rows: list[_Droppable] | None = None


class _Table(_MoeTable):
    kind: _Name | None = None
    rebuild: bool | None = None


class _Shape(Section):
    model_dim: Count | None = None
    inter_dim: Count | None = None
    experts: Count | None = None
    topk: Count | None = None
    fused_shared_experts: CountOrZero | None = None
    pad_to: Count | None = None
    quant: _Quant | None = None
    activation: _Name | None = None
    dtype: Literal["bfloat16", "float16"] | None = None


class _Moe(Section):
    shape: _Shape | None = None
    tables: list[_MoeTable] | None = None
    require: dict[_Name, list[Count]] | None = None


class _Smoke(Section):
    skip: list[Line] | None = None
    signatures: Line | None = None
    long_context: Annotated[int, Meta(ge=0, le=10**7)] | None = None
    max_step_ms: Annotated[float, Meta(ge=0.001, le=10**6)] | None = None
    soak_seconds: Annotated[float, Meta(ge=0, le=MAX_SOAK_SECONDS)] | None = None
    soak_clients: Annotated[int, Meta(ge=1, le=MAX_SOAK_CLIENTS)] | None = None
    deep_acceptance: Annotated[float, Meta(ge=0.0001, le=1)] | None = None


class _Requirement(Section):
    task: Line | None = None
    metric: Line | None = None
    floor: Annotated[float, Meta(ge=0, le=1)] | None = None
    reference: Line | None = None
    max_drop: Annotated[float, Meta(ge=0, le=0.5)] | None = None


class _Eval(Section):
    tasks: list[Line] | None = None
    data: Line | None = None
    limit: CountOrZero | None = None
    shots: CountOrZero | None = None
    profile: _Name | None = None
    seeds: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    max_tokens: Count | None = None
    max_turns: Count | None = None
    user_model: Line | None = None
    user_url: Annotated[str, text("a URL", r"https?://\S+")] | None = None
    require: list[_Requirement] | None = None


class _Quantize(Section):
    source: Line | None = None
    scheme: Scheme | None = None
    template: _Name | None = None
    exclude: list[Line] | None = None
    include: list[Line] | None = None
    quark: _Version | None = None


class ManifestFile(Section):
    format: Count | None = None
    extends: Line | None = None
    model: Line | None = None
    weights: dict[Line, _Sha256] | None = None
    gpu: Line | None = None
    compute_units: Count | None = None
    sglang: _Upstream | None = None
    aiter: _Upstream | None = None
    base: _Base | None = None
    source_build: _SourceBuild | None = None
    env: _Env | None = None
    moe: _Moe | None = None
    tables: list[_Table] | None = None
    eval: _Eval | None = None
    quantize: _Quantize | None = None
    smoke: _Smoke | None = None
    accept: AcceptSection | None = None
    profiles: dict[_Name, _Profile] | None = None
