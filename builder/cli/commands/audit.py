import argparse

from builder import api
from builder.audit.model import Audit
from builder.audit.outcomes import ServerOutcome, in_words
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome
from builder.dryrun.record import DryRun
from builder.recipe.gpu_models import GIB

MODEL_HELP = "a Hugging Face id, a folder or a config.json"
DRY_RUN_OPTIONS = ("gpu", "static", "python", "trust_remote_code")


def add_dry_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpu", help="another GPU than the recipe's: mi355x (gfx950) or mi300x (gfx942)")
    add("--static", action="store_true", help="no dry run: quick, with no torch, and the keys are assumed")
    add("--python", metavar="PATH", help="dry-run with this interpreter, which has sglang's requirements")
    add("--trust-remote-code", action="store_true", help="let the dry run execute the model's own config code")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF")
    parser.add_argument("--stock", action="store_true", help="leave our patches, tables and [accept] out")
    parser.add_argument("--all", action="store_true", help="also list CUDA-only kernels that this model does not reach")
    parser.add_argument(
        "--profile", dest="profiles", action="append", default=[], help="only this profile; may be repeated"
    )
    parser.add_argument(
        "--image",
        nargs="?",
        const=True,
        default=False,
        metavar="REF",
        help="dry-run inside the latest build, or this image",
    )
    parser.add_argument(
        "--compile", action="store_true", help="compile the Triton kernels too; minutes, the first time"
    )
    parser.add_argument("--own-depth", action="store_true", help="leave out the gate's other draft depths; quicker")
    parser.add_argument(
        "--fail-on",
        choices=("error", "slow"),
        default="slow",
        help="the least severity that is exit 1 (default: slow, so any finding)",
    )
    add_dry_run_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    audit = api.audit(
        open_recipe(args),
        args.model,
        **given(args, "sglang", "aiter", "stock", "profiles", "image", "compile", "own_depth", *DRY_RUN_OPTIONS),
    )
    verdict = audit.verdict_on(args.fail_on)
    return Outcome(audit.to_json() | {"verdict": verdict}, audit_lines(audit, args.all), EXIT_CODES[verdict])


def _run_line(run: DryRun, servers: list[ServerOutcome]) -> str:
    facts = run.to_json()
    parts = [in_words(servers)]
    if run.weight_bytes:
        parts.append(f"{run.weight_bytes / GIB:.0f} GiB of weights a GPU")
    if facts["kv_tokens"] and servers[0].outcome != "does not start":
        parts.append(f"room for {facts['kv_tokens']:,} tokens")
    return f"  {run.profile.name} ({run.profile.layout}): {', '.join(parts)}"


def audit_lines(audit: Audit, with_unreached: bool = False) -> list[str]:
    what = f"{audit.checkpoint.architecture} on sglang {audit.source.tree.label}"
    errors = sum(finding.severity == "error" for finding in audit.findings)
    count = f"{len(audit.findings)} findings, {errors} error and {len(audit.findings) - errors} slow"
    lines = [f"{what}: {count if audit.findings else '0 findings'} ({audit.method.replace('-', ' ')})"]
    lines += [_run_line(run, audit.servers[run.profile.name]) for run in audit.runs]
    if audit.compiled:
        lines.append(f"  {len(audit.compiled)} Triton kernels compile, with Triton {audit.compiled[0].triton}")
    for finding in audit.findings:
        compiler = f" (compiler: {finding.facts['compiler']})" if "compiler" in finding.facts else ""
        lines += [
            "",
            f"{finding.severity}: {finding.kind}  {finding.file}:{finding.line}{compiler}",
            f"  {finding.message}",
        ]
        accepted = finding.facts.get("accepted")
        lines += [f"  so: {finding.consequence}", f"  accepted: {accepted}" if accepted else f"  try: {finding.remedy}"]
    if audit.kernels and (others := audit.kernels.others):
        lines += [
            "",
            f"{len(others)} more of the {audit.kernels.kernel_count} JIT kernels are CUDA-only, and this model's code does not reach them",
        ]
        lines += [f"  {finding.file}:{finding.line}: {finding.message}" for finding in others if with_unreached]
    return [
        *lines,
        *audit.accept.lines(),
        *(f"note: {note}" for note in audit.notes),
        *(f"not checked: {line}" for line in audit.unchecked),
    ]
