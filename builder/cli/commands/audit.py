import argparse

from builder import api
from builder.audit.model import Audit
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome
from builder.dryrun.gpus import GIB
from builder.dryrun.record import DryRun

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
    add_dry_run_options(parser)
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    audit = api.audit(
        open_recipe(args), args.model, **given(args, "sglang", "aiter", "stock", "profiles", "image", *DRY_RUN_OPTIONS)
    )
    return Outcome(audit.to_json(), audit_lines(audit, args.all), EXIT_CODES[audit.verdict])


def _run_line(run: DryRun) -> str:
    facts = run.to_json()
    parts = ["starts" if run.has_started else "did not get as far as a start"]
    if run.weight_bytes:
        parts.append(f"{run.weight_bytes / GIB:.0f} GiB of weights a GPU")
    if facts["kv_tokens"]:
        parts.append(f"room for {facts['kv_tokens']:,} tokens")
    return f"  {run.profile.name} ({run.profile.layout}): {', '.join(parts)}"


def audit_lines(audit: Audit, with_unreached: bool = False) -> list[str]:
    what = f"{audit.checkpoint.architecture} on sglang {audit.source.tree.label}"
    lines = [f"{what}: {len(audit.findings)} findings ({audit.method.replace('-', ' ')})", *map(_run_line, audit.runs)]
    for finding in audit.findings:
        compiler = f" (compiler: {finding.facts['compiler']})" if "compiler" in finding.facts else ""
        lines += ["", f"{finding.kind}  {finding.file}:{finding.line}{compiler}", f"  {finding.message}"]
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
