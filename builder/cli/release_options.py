"""What `publish`, `promote` and `ship` share."""

import argparse
from pathlib import Path
from typing import Any

from builder.cli.options import context_of, given, manifest_of
from builder.cli.output import Outcome
from builder.release.publish import DEFAULT_TEMPLATE, Published
from builder.release.status import ReleaseStatus
from builder.support.files import human_size


def add_tag_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--tag-template",
        default=DEFAULT_TEMPLATE,
        metavar="TEXT",
        help="used when no tag is given (default: %(default)s)",
    )
    add("--force", action="store_true", help="move a release tag that names another image")
    add("--sign", action="store_true", help="sign the image and its evidence with cosign, keyless")
    add("--key", help="sign with this cosign key instead")
    add(
        "--transparency-log",
        action=argparse.BooleanOptionalAction,
        help="name the image in sigstore's public log (default: only for a keyless signature, which needs it)",
    )


def add_release_options(parser: argparse.ArgumentParser) -> None:
    add_tag_options(parser)
    add = parser.add_argument
    add("--dry-run", action="store_true", help="show the plan and its bytes, and send nothing")
    add(
        "--report",
        type=Path,
        action="append",
        default=[],
        metavar="JSON",
        help="a report from another machine to attach",
    )


def _release_lines(standing: ReleaseStatus | None) -> list[str]:
    if standing is None:
        return []
    if standing.is_met:
        return ["; ".join(filter(None, ["gate     passed", standing.note]))]
    return [f"gate     {len(standing.failures)} unresolved failures, and {len(standing.missing)} checks are missing"]


def release_of(args: argparse.Namespace) -> dict[str, Any]:
    own = {"reports": args.report, "manifest": manifest_of(args), "context": context_of(args)}
    return given(args, "tag_template", "force", "dry_run", "sign", "key", "transparency_log", "workspace") | own


def published_outcome(done: Published) -> Outcome:
    if done.dry_run:
        verb = "would tag"
    elif done.previous == done.digest:
        verb = "already tagged"
    else:
        verb = "tagged"
    lines = [f"{action:<8} {len(each)} blobs, {human_size(sum(each))}" for action, each in done.sizes.items()]
    if done.why_no_provenance:
        lines.append(
            f"no provenance or SBOM: it was not built here, and cannot be made again: {done.why_no_provenance}"
        )
        lines.append("  try: publish it from the machine that built it, or build it here first")
    lines += [
        f"evidence {', '.join(done.attached) or 'none'} ({human_size(done.attached_bytes)}); {'signed' if done.is_signed else 'not signed'}",
        *done.accept.lines(),
        *_release_lines(done.standing),
        f"{verb} {done.target}",
        f"digest: {done.digest}",
    ]
    return Outcome(done.to_json(), lines)
