"""Smoke reports for tests of what is done with them."""

import json
from pathlib import Path

from builder.gate.report import SmokeReport, now
from builder.image.build_records import record_of
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.support.context import Context
from builder.support.verdicts import Check


def built_image(digest):
    context = Context.from_environment()
    record = record_of(digest, context.cache)
    return open_image(parse_reference(f"oci:{record['layout']}:{record['tag']}"), context)


def need_in(digest):
    return requirements_of(ImageRecord(built_image(digest), digest))


def report_on(need, digest, failing=(), only="", **changes):
    """A run of the checks whose ids start with `only`, and of the quick ones."""
    ids = [check for check in need.checks if "/" not in check or check.startswith(only)]
    checks = [Check(check, "fail" if check in failing else "pass", "scripted") for check in ids]
    report = SmokeReport("full", need.name, Path(), digest, checks=checks, gate_settings=need.gate_settings)
    report.finished = now()
    return {**report.to_json(), **changes}


def as_option(report, name="smoke.json"):
    Path(name).write_text(json.dumps(report))
    return ["--report", name]


def smoke_report(digest, **changes):
    return as_option(report_on(need_in(digest), digest, **changes))
