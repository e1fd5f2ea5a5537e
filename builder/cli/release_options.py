"""What `publish` and `promote` share."""

import argparse
from pathlib import Path

from builder.cli.output import Outcome
from builder.errors import BadInput
from builder.oci.reference import RegistryReference
from builder.pipeline.publishing import DEFAULT_TEMPLATE, PublishOptions, publish
from builder.release.cosign import Cosign
from builder.release.recorded import Recorded
from builder.release.standing import Standing
from builder.support.context import Context
from builder.support.files import human_size


def add_release_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--tag-template",
        default=DEFAULT_TEMPLATE,
        metavar="TEXT",
        help="used when no tag is given (default: %(default)s)",
    )
    add("--force", action="store_true", help="move a release tag that names another image")
    add("--dry-run", action="store_true", help="show the plan and its bytes, and send nothing")
    add(
        "--report",
        type=Path,
        action="append",
        default=[],
        metavar="JSON",
        help="a report from another machine to attach",
    )
    add("--sign", action="store_true", help="sign the image and its evidence with cosign, keyless")
    add("--key", help="sign with this cosign key instead")
    add("--no-transparency-log", action="store_true", help="with --key: keep the signature out of the public log")


def _standing_lines(standing: Standing | None) -> list[str]:
    if standing is None:
        return []
    if standing.is_met:
        return ["; ".join(filter(None, ["gate     passed", standing.note]))]
    return [f"gate     {len(standing.failures)} failures stand, and {len(standing.missing)} checks are missing"]


def run_publish(
    recorded: Recorded, target: RegistryReference, args: argparse.Namespace, context: Context, candidate: bool
) -> Outcome:
    if args.no_transparency_log and not args.key:
        raise BadInput("--no-transparency-log goes with --key", hint="a keyless signature needs the log")
    signer = Cosign(args.key, transparency_log=not args.no_transparency_log) if args.sign or args.key else None
    done = publish(
        recorded,
        target,
        PublishOptions(args.tag_template, candidate, args.force, args.dry_run, args.report, signer),
        context,
    )
    sizes = {
        action: [t.descriptor.size for t in done.transfers if t.action == action]
        for action in ("present", "mount", "upload")
    }
    verb = "would tag" if args.dry_run else "already tagged" if done.previous == done.digest else "tagged"
    lines = [f"{action:<8} {len(each)} blobs, {human_size(sum(each))}" for action, each in sizes.items()]
    lines += [
        f"evidence {', '.join(done.attached)} ({human_size(done.attached_bytes)}); {'signed' if signer else 'not signed'}",
        *done.accept.lines(),
        *_standing_lines(done.standing),
        f"{verb} {done.target}",
        f"digest: {done.digest}",
    ]
    document = {
        "digest": done.digest,
        "ref": str(done.target),
        "previous": done.previous,
        "dry_run": args.dry_run,
        "attached": done.attached,
        "attached_bytes": done.attached_bytes,
        "accepted": done.accept.to_json(),
        "release": done.standing and done.standing.to_json(),
    }
    return Outcome({**document, "bytes": {action: sum(each) for action, each in sizes.items()}}, lines)
