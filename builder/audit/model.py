"""An audit's result, and the static audit, which needs no torch."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import msgspec

from builder.audit import shapes
from builder.audit.architectures import first_release_with, module_of
from builder.audit.kernels import KernelAudit, audit_kernels, confirmed, unset_keys
from builder.audit.model_subprocess import model_from, probe
from builder.audit.outcomes import ServerOutcome, worst
from builder.audit.quant import audit_quant, excludes_of
from builder.audit.reachability import ReachSettings
from builder.dryrun.findings import Finding, Severity
from builder.dryrun.lookups import GemmLookup
from builder.dryrun.record import DryRun
from builder.dryrun.simulator.events import KernelCompiled
from builder.image.requirements.record import check_accepted_kinds
from builder.image.requirements.servers import own_depth
from builder.patches.merge.series_merge import CarriedSeries, CarryJob, series_on
from builder.patches.patched_tree import PatchedTree
from builder.patches.series import load_series
from builder.proofs.model_probe import Model
from builder.proofs.runner import Prover
from builder.proofs.toolchain import find_toolchain
from builder.recipe.accept import Accept
from builder.recipe.manifest import Manifest, MoeShape
from builder.recipe.sources.checkpoint import Checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.runners.server.profile import Profile
from builder.support.errors import Unavailable
from builder.support.files import code_hash, content_key
from builder.support.verdicts import Verdict
from builder.tables.columns import key_json
from builder.tables.kinds import MOE
from builder.tables.lookup import Coverage, coverage_of, untuned_keys
from builder.tables.recipe_tables import recipe_tables
from builder.tables.table import Key

_SPARSE_BACKENDS = ("sglang.srt.layers.attention.dsa_backend", "sglang.srt.layers.attention.nsa_backend")
MAIN_LAYERS = "MoE layers"
DRAFT_LAYER = "draft layer"
_ROCM_BACKEND = "sglang.srt.layers.attention.aiter_backend"


@dataclass
class Audit:
    checkpoint: Checkpoint
    source: PatchedTree
    profiles: list[Profile]
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    kernels: KernelAudit | None = None
    shape: MoeShape | None = None
    coverage: list[tuple[str, Coverage]] = field(default_factory=list)
    keys_to_tune: list[Key] = field(default_factory=list)
    accept: Accept = field(default_factory=Accept)
    method: Literal["dry-run", "static"] = "static"
    runs: list[DryRun] = field(default_factory=list)  # one for each profile
    runs_at_other_depths: list[DryRun] = field(default_factory=list)
    servers: dict[str, list[ServerOutcome]] = field(default_factory=dict)  # by profile; its own depth comes first
    compiled: list[KernelCompiled] | None = None  # None unless Triton's kernels were compiled
    gemm_lookups: list[GemmLookup] = field(default_factory=list)
    keys_are_assumed: bool = True  # the MoE keys are from our rules, and not from aiter's own code
    notes: list[str] = field(default_factory=list)

    def verdict_on(self, least: Severity) -> Verdict:
        """A finding fails it if it is at least that severe, and is not accepted."""
        if any(finding.severity in (least, "error") and "accepted" not in finding.facts for finding in self.findings):
            return "fail"
        return "not-run" if self.unchecked else "pass"

    @property
    def verdict(self) -> Verdict:
        return self.verdict_on("slow")

    def server_of(self, run: DryRun) -> ServerOutcome:
        return next(server for server in self.servers[run.profile.name] if server.depth == own_depth(run.profile))

    def put_errors_first(self) -> None:
        self.findings.sort(
            key=lambda finding: ("accepted" in finding.facts, finding.severity != "error", not finding.stops)
        )

    def to_json(self) -> dict[str, Any]:
        return audit_json(self) | {"verdict": self.verdict}


def _run_json(run: DryRun, servers: list[ServerOutcome]) -> dict[str, Any]:
    return {
        **run.to_json(),
        "started": run.has_started and servers[0].outcome != "does not start",
        "outcome": worst(servers),
        "depths": {str(server.depth): server.outcome for server in servers},
    }


def audit_json(audit: Audit) -> dict[str, Any]:
    lookups = [
        {"profile": layout.profile.name, "part": part, "key": key_json(bucket.key), "table": bucket.table}
        | {"assumed": audit.keys_are_assumed}
        for part, layout in audit.coverage
        for bucket in layout.buckets
    ]
    return {
        "architecture": audit.checkpoint.architecture,
        "sglang": audit.source.tree.label,
        "findings": [finding.to_json() for finding in audit.findings],
        "unreached_kernels": [finding.to_json() for finding in audit.kernels.others] if audit.kernels else [],
        "possible_kernels": [finding.to_json() for finding in audit.kernels.possible] if audit.kernels else [],
        "method": audit.method,
        "dry_runs": [_run_json(run, audit.servers[run.profile.name]) for run in audit.runs],
        "compiled_kernels": None if audit.compiled is None else list(map(asdict, audit.compiled)),
        "moe_lookups": lookups,
        "gemm_lookups": [lookup.to_json() for lookup in audit.gemm_lookups],
        "notes": audit.notes,
        "not_checked": audit.unchecked,
        "accepted": audit.accept.to_json(),
    }


def recipes_series_on(recipe: Inputs, inputs: Inputs, prover: Prover | None = None) -> CarriedSeries:
    """The sglang that `inputs` names, with as much of the recipe's series as can be carried to it."""
    manifest = inputs.manifest
    source = PatchedTree(inputs.tree("sglang"))
    job = CarryJob(load_series(manifest.series["sglang"]), manifest.gpu, recipe.tree("sglang"), source, prover)
    return series_on(job, inputs.context)


def patched_sglang(recipe: Inputs, inputs: Inputs, unchecked: list[str]) -> PatchedTree:
    carried = recipes_series_on(recipe, inputs)
    unchecked += [
        f"{o.patch.name} is left out: {o.evidence}" for o in carried.outcomes if o.state in ("conflict", "blocked")
    ]
    return carried.result


def remembered(
    inputs: Inputs, source: PatchedTree, question: object, work: Callable[[], Any], is_whole: Callable[[Any], bool]
) -> Any:
    """What could not be checked is tried again: the cause may have been this machine's."""
    if source.identity:
        key = content_key(code_hash("audit", "proofs"), source.identity, inputs.manifest.gpu, question)
    else:
        key = None
    if key is None or (answer := inputs.context.cache.recall("audit", key)) is None:
        answer = work()
        if key and is_whole(answer):
            inputs.context.cache.remember("audit", key, answer)
    return answer


def audit_model(checkpoint: Checkpoint, inputs: Inputs, source: PatchedTree, *, stock: bool = False) -> Audit:
    manifest = inputs.manifest
    context = inputs.context
    audit = Audit(checkpoint, source, shapes.for_model(list(manifest.profiles.values()), checkpoint))
    steps = max((profile.speculation.steps for profile in audit.profiles if profile.speculation), default=0)
    module = module_of(source, checkpoint.architecture)
    models: dict[str, Model] = {}
    if module is None:
        audit.findings.append(missing_architecture(checkpoint, source, inputs, audit.unchecked))
        audit.unchecked.append("kernels and quant names: this sglang has no code for the model")
    else:
        question = ["layers", checkpoint.config, bool(steps)]
        built = remembered(
            inputs,
            source,
            question,
            lambda: probe(source, checkpoint.config, manifest.gpu, bool(steps), context),
            lambda built: not any(isinstance(value, str) for value in built.values()),
        )
        models = {role: model_from(value) for role, value in built.items() if not isinstance(value, str)}
        if steps and "draft" in models and models["draft"].architecture == checkpoint.architecture:
            del models["draft"]
            built["draft"] = "this sglang has no draft class for it"
        if checkpoint.quantization or checkpoint.number(*shapes.EXPERT_COUNT_KEYS):
            audit.unchecked += [
                f"quant names and expert fusion of the {role} model: {why}"
                for role, why in built.items()
                if isinstance(why, str)
            ]
        _audit_kernels(audit, inputs, module, models.get("draft"), steps)
    if checkpoint.quantization:
        excludes_of(checkpoint)  # a malformed list is an error even where no model was built
        audit.findings += [
            finding for role, model in models.items() for finding in audit_quant(checkpoint, model, role == "draft")
        ]
        if checkpoint.tensors is None:
            audit.unchecked.append("stored tensor types: no safetensors index or headers are at hand")
    try:
        _audit_moe(audit, inputs, models, stock)
    except shapes.ShapeUnknown as error:
        audit.unchecked.append(f"MoE keys: {error}")
    audit.put_errors_first()
    return audit


def missing_architecture(checkpoint: Checkpoint, source: PatchedTree, inputs: Inputs, unchecked: list[str]) -> Finding:
    name = checkpoint.architecture
    first = None
    try:
        first = first_release_with(name, source.tree, inputs.context)
        if first:
            remedy = f"{first} is the first release that has it: dayzero new MODEL --sglang {first}"
        else:
            remedy = "no release has it yet; pin a commit or a nightly that does"
    except Unavailable as error:
        unchecked.append(f"the first release that has {name}: {error.message}")
        remedy = "pin a later sglang"
    message = f"sglang {source.tree.label} has no {name}"
    consequence = "the server refuses the model, or runs it slowly through its Transformers fallback"
    return Finding(
        "unknown-architecture",
        checkpoint.file,
        checkpoint.line_of(name),
        message,
        consequence,
        remedy,
        {"first_release": first},
    )


def _audit_kernels(audit: Audit, inputs: Inputs, module: str, draft: Model | None, steps: int) -> None:
    source = audit.source
    gpu = inputs.manifest.gpu
    context = inputs.context
    classes = [(module, audit.checkpoint.architecture)]
    if draft:
        classes.append(("sglang." + draft.file.removesuffix(".py").replace("/", "."), draft.architecture))
    backends = _SPARSE_BACKENDS if audit.checkpoint.language.get("index_topk") else (_ROCM_BACKEND,)
    toolchain = find_toolchain(context.cache)
    keys = unset_keys(source, audit.checkpoint.language)
    settings = ReachSettings(steps, keys, " ".join(word for profile in audit.profiles for word in profile.args))

    def work() -> dict[str, Any]:
        with context.progress.task("following the model's code to its kernels"):
            found = audit_kernels(source, gpu, classes, backends, settings)
        return asdict(confirmed(found, source, gpu, toolchain, context) if toolchain else found)

    question = ["kernels", classes, backends, asdict(settings), toolchain and toolchain.description]
    stored = remembered(inputs, source, question, work, lambda found: not found["unchecked"])
    audit.kernels = msgspec.convert(stored, KernelAudit)
    audit.findings += audit.kernels.reachable
    audit.unchecked += audit.kernels.unchecked
    if audit.kernels.reachable and toolchain is None:
        audit.unchecked.append("the compiler's confirmation: none is set up; `dayzero prove` sets one up")


def _audit_moe(audit: Audit, inputs: Inputs, models: dict[str, Model], stock: bool) -> None:
    checkpoint = audit.checkpoint
    audit.shape = shapes.shape_of(checkpoint, models.get("target"))
    if audit.shape is None:
        return
    tables = recipe_tables(inputs.with_manifest(replace(inputs.manifest, moe_shape=None)), stock=stock)
    audit.unchecked += tables.not_checked([MOE])
    parts = [(MAIN_LAYERS, audit.shape, audit.profiles)]
    if "draft" in models and (draft := shapes.shape_of(checkpoint, models["draft"])) not in (None, audit.shape):
        parts.append(
            (DRAFT_LAYER, draft or audit.shape, [profile for profile in audit.profiles if profile.speculation])
        )
    for part, shape, profiles in parts:
        audit.unchecked += [
            f"{p.name}: {p.layout} does not divide this model's experts" for p in profiles if not shapes.fits(shape, p)
        ]
        coverage = coverage_of(shape, [p for p in profiles if shapes.fits(shape, p)], inputs.manifest, tables.moe_keys)
        audit.notes = [
            "the MoE keys are assumed from the config: sglang may pad, fuse or convert, which a dry run shows"
        ]
        audit.coverage += [(part, layout) for layout in coverage]
        audit.keys_to_tune += untuned_keys(coverage, tables.moe_keys.rules)
        audit.findings += shapes.untuned_findings(checkpoint, coverage, part, tables.has_every_moe_row, audit.unchecked)


def mark_accepted(audit: Audit, manifest: Manifest) -> None:
    """Give each finding that the recipe's [accept] names its reason, as the fact `accepted`."""
    check_accepted_kinds(manifest)
    audit.accept = manifest.accept

    def reason_for(finding: Finding) -> str | None:
        if finding.kind == "moe-untuned":
            required = manifest.required_tokens.get(finding.facts["profile"], ())
            if finding.facts["part"] == MAIN_LAYERS and not set(required).isdisjoint(finding.facts["tokens"]):
                return None
        if finding.kind in ("moe-untuned", "gemm-untuned"):
            reasons = [manifest.accept.reason_for_shape(key) for key in finding.facts["keys"]]
            if all(reasons):
                return "; ".join(dict.fromkeys(map(str, reasons)))
        return manifest.accept.reason_for_finding(finding.kind, finding.text)

    audit.findings = [
        replace(finding, facts={**finding.facts, "accepted": reason}) if (reason := reason_for(finding)) else finding
        for finding in audit.findings
    ]
    audit.put_errors_first()
