"""What the simulator can tell its caller. Both sides import this module, so it needs only the standard library."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

Stage = Literal["set-up", "import", "flags", "build", "load", "prepare", "start-up", "forward"]
# "ours" is an error that the simulator may have caused; a "refusal" is one that sglang or aiter raises on purpose.
ErrorKind = Literal["refusal", "broken-code", "cuda-only-import", "crash", "ours"]
Scalar = bool | int | float | str | None
RECORDED_TRITON = "3.6.0"  # the version that Triton gives where it is not run
REQUESTS = ("warm-up", "full chunk", "sampled")
# What upstream's docker/rocm.Dockerfile installs for the GPU.
GPU_LIBRARIES = (
    *("aiter", "triton", "triton_kernels", "sgl_kernel", "tilelang", "flydsl", "torchao", "amdsmi", "mori"),
    "fast_hadamard_transform",
)


@dataclass(frozen=True)
class Event:
    """Each is sent as a line of JSON, with the name of its class."""


@dataclass(frozen=True)
class CallSite:
    """The innermost line of sglang on the stack."""

    file: str = ""
    line: int = 0
    trail: list[str] = field(default_factory=list)  # the functions that lead there
    guessed: bool = False  # one of them took a branch on a value that only a GPU could have given


@dataclass(frozen=True)
class Need:
    """What sglang asks of a library: a module, a name in it, or that a call binds."""

    module: str
    name: str = ""
    positional: int | None = None  # how many arguments, if it is a call
    keywords: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    """One for the scheduler, as its tokenizer would hand it on."""

    prompt: list[int]
    sampling: dict[str, float]
    top_logprobs: int = 0
    logprobs_from: int = -1  # the place in the prompt; by default only the reply has them


@dataclass(frozen=True)
class Error(Event):
    kind: ErrorKind
    stage: Stage
    role: str  # "target" or "draft"
    message: str
    site: CallSite
    module: str | None = None  # that could not be imported
    tensor: str | None = None  # that was being loaded
    layer: str | None = None  # that was running
    follows_another: bool = False  # an earlier layer failed, so this one's input was unknown
    by_parser: bool = False  # sglang's parser refused the flags
    need: Need | None = None  # that a library does not meet
    in_aiter: str | None = None  # the file and line there that raised it
    request: str | None = None  # that was being served
    lacking_type: bool = False  # the GPU has no such type
    kernel: str | None = None  # of Triton's, that was being compiled


@dataclass(frozen=True)
class NotChecked(Event):
    message: str  # what, a colon, and why
    may_pass_later: bool = False  # the cause may be this machine's


@dataclass(frozen=True)
class ImportCaught(Event):
    """A library lacks something, and sglang goes on without it."""

    need: Need
    site: CallSite


@dataclass(frozen=True)
class LimitReached(Event):
    message: str


@dataclass(frozen=True)
class DeprecationLogged(Event):
    text: str


@dataclass(frozen=True)
class LogKept(Event):
    """What the job printed, if it asked for that."""

    stdout: str
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout + self.stderr


@dataclass(frozen=True)
class FileWritten(Event):
    name: str
    text: str


@dataclass(frozen=True)
class CommandEnded(Event):
    status: int


@dataclass(frozen=True)
class JobFinished(Event):
    """The job was done to its end."""


@dataclass(frozen=True)
class ProcessEnded(Event):
    peak_bytes: int


@dataclass(frozen=True)
class ImportFailed(Event):
    module: str
    message: str
    file: str


@dataclass(frozen=True)
class FlagsListed(Event):
    names: dict[str, str]  # the setting that each flag sets
    retired: dict[str, str]  # what sglang says to use in place of each
    refused: list[str]
    defaults: dict[str, Scalar]


@dataclass(frozen=True)
class ChatTemplateNamed(Event):
    name: str
    is_built_in: bool


@dataclass(frozen=True)
class FilesFound(Event):
    present: list[str]  # of those that the profile names


@dataclass(frozen=True)
class SettingsResolved(Event):
    values: dict[str, Scalar]


@dataclass(frozen=True)
class UnknownModelType(Event):
    model_type: str
    message: str


@dataclass(frozen=True)
class BuiltLayer:
    name: str
    kind: str  # "linear" or "moe"
    scheme: str
    is_quantised: bool
    fused_shared_experts: int


@dataclass(frozen=True)
class ModelBuilt(Event):
    role: str
    architecture: str
    module: str
    layers: list[BuiltLayer]
    classes: list[tuple[str, str]]  # the module and name of each of sglang's that it is made of
    fused_projections: dict[str, Any]
    looked_up_as: dict[str, list[str]]  # by layer, the names that sglang tried on the exclude list


@dataclass(frozen=True)
class WeightsSized(Event):
    role: str
    bytes: int


@dataclass(frozen=True)
class WeightsLoaded(Event):
    role: str
    read: list[str]  # stored tensors
    empty: list[str]  # parameters that none filled


@dataclass(frozen=True)
class AttentionBackendBuilt(Event):
    module: str
    name: str


@dataclass(frozen=True)
class ServerStarted(Event):
    kv_tokens: int | None


@dataclass(frozen=True)
class PassRun(Event):
    role: str
    mode: str
    tokens: int


@dataclass(frozen=True)
class RequestServed(Event):
    name: str
    verified_drafts: bool


@dataclass(frozen=True)
class KernelCompiled(Event):
    name: str
    hash: str
    lds_bytes: int
    triton: str  # its version


@dataclass(frozen=True)
class VerifyReadTemperature(Event):
    pass


@dataclass(frozen=True)
class JitKernelLoaded(Event):
    files: list[str]
    wrappers: list[str]
    site: CallSite
    has_fallback: bool  # sglang goes on if the compile fails


@dataclass(frozen=True)
class JitKernelCompiled(Event):
    module: str
    error: str | None = None


@dataclass(frozen=True)
class TritonConfigLookedUp(Event):
    role: str
    file: str
    found: bool


@dataclass(frozen=True)
class SwitchesRead(Event):
    switches: dict[str, bool]
    built: list[str]  # classes, each as MODULE:NAME
    not_built: list[str]


@dataclass(frozen=True)
class AiterCalled(Event):
    """A call of a MoE or GEMM function."""

    function: str
    values: list[Any]  # its arguments, as `aiter_calls.described` gives them
    keywords: list[str]  # the names of the last of those
    role: str
    layer: str | None  # the innermost linear or MoE layer that was running
    site: CallSite

    @property
    def is_moe(self) -> bool:
        return self.function.endswith(".fused_moe")

    @property
    def has_shapes(self) -> bool:
        needed = self.values[: 5 if self.is_moe else 2]
        return len(needed) > 1 and all(isinstance(value, dict) and "shape" in value for value in needed)

    def is_a_weight(self, place: int) -> bool:
        """The weights follow the activations: two of them for a MoE, and one for a GEMM. The rest go by name."""
        name = dict(enumerate(self.keywords, len(self.values) - len(self.keywords))).get(place, "")
        return place in ((1, 2) if self.is_moe else (1,)) or name.startswith(("w", "bias", "expert_mask"))

    @property
    def question(self) -> str:
        """The call without its batch size, since every size is asked about."""
        shapes = [value.get("shape") if isinstance(value, dict) else None for value in self.values]
        values = [
            {**value, "shape": shape[1:]} if shape and not self.is_a_weight(place) else value
            for place, (value, shape) in enumerate(zip(self.values, shapes, strict=True))
        ]
        return json.dumps([self.function, values], sort_keys=True)


@dataclass(frozen=True)
class AiterAnswer(Event):
    question: str


@dataclass(frozen=True)
class KeyLookedUp(AiterAnswer):
    tokens: int
    table: str
    key: dict[str, int | str]
    found: bool


@dataclass(frozen=True)
class CallFailed(AiterAnswer):
    message: str
