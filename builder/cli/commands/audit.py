import argparse

from builder import api
from builder.audit.model import Audit
from builder.cli.options import REF_HELP, add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome

MODEL_HELP = "a Hugging Face id, a folder or a config.json"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--sglang", metavar="REF", help=REF_HELP)
    parser.add_argument("--aiter", metavar="REF")
    parser.add_argument("--stock", action="store_true", help="leave our patches, tables and [accept] out")
    parser.add_argument("--all", action="store_true", help="also list CUDA-only kernels that this model does not reach")
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    audit = api.audit(open_recipe(args), args.model, **given(args, "sglang", "aiter", "stock"))
    return Outcome(audit.to_json(), audit_lines(audit, args.all), EXIT_CODES[audit.verdict])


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
