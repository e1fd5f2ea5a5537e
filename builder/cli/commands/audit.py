import argparse
from typing import Any

from builder.audit.checkpoint import load_checkpoint
from builder.cli.options import REF_HELP, add_common, open_recipe
from builder.cli.output import EXIT_CODES, Outcome
from builder.moe.columns import key_json
from builder.patching.applying import PatchedTree
from builder.pipeline.auditing import Audit, audit_model, mark_accepted, patched_sglang

MODEL_HELP = "a Hugging Face id, a folder or a config.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF")
    parser.add_argument("--stock", action="store_true", help="leave our patches, tables and [accept] out")
    parser.add_argument("--all", action="store_true", help="also list CUDA-only kernels that this model does not reach")
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args)
    checkpoint, inputs = load_checkpoint(args.model, recipe.context), recipe.at(sglang=args.sglang, aiter=args.aiter)
    left_out: list[str] = []
    source = PatchedTree(inputs.tree("sglang")) if args.stock else patched_sglang(recipe.inputs, inputs, left_out)
    audit = audit_model(checkpoint, inputs, source, stock=args.stock)
    audit.unchecked += left_out
    if not args.stock:
        mark_accepted(audit, inputs.manifest)
    has_failed = any("accepted" not in finding.facts for finding in audit.findings)
    verdict = "fail" if has_failed else "not-run" if audit.unchecked else "pass"
    return Outcome(audit_json(audit) | {"verdict": verdict}, audit_lines(audit, args.all), EXIT_CODES[verdict])


def audit_json(audit: Audit) -> dict[str, Any]:
    lookups = [
        {"profile": layout.profile.name, "part": part, "key": key_json(bucket.key), "table": bucket.table}
        for part, layout in audit.coverage
        for bucket in layout.buckets
    ]
    return {
        "architecture": audit.checkpoint.architecture,
        "sglang": audit.source.tree.label,
        "findings": [finding.to_json() for finding in audit.findings],
        "unreached_kernels": [finding.to_json() for finding in audit.kernels.others] if audit.kernels else [],
        "moe_lookups": lookups,
        "not_checked": audit.unchecked,
        "accepted": audit.accept.to_json(),
    }


def audit_lines(audit: Audit, with_unreached: bool = False) -> list[str]:
    lines = [f"{audit.checkpoint.architecture} on sglang {audit.source.tree.label}: {len(audit.findings)} findings"]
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
    return [*lines, *audit.accept.lines(), *(f"not checked: {line}" for line in audit.unchecked)]
