"""What two audits of one model say will be different."""

import re
from collections import defaultdict
from collections.abc import Iterator

from builder.audit.model import Audit, audit_json
from builder.audit.outcomes import worst
from builder.dryrun.findings import Finding
from builder.dryrun.record import DryRun

_OF_ONE_RUN = re.compile(r"port$|_path$|seed$|served_model_name|load_format|_dir$|_folder$")
_COMPARED_BY_KEY = ("moe-untuned", "gemm-untuned")


def _of_a_profile(old: DryRun, new: DryRun) -> Iterator[str]:
    was, now = (", ".join(run.to_json()["attention_backends"]) for run in (old, new))
    if was and now and was != now:
        yield f"attention runs in {now}, and ran in {was}"
    for name, value in old.settings.items():
        if new.settings.get(name) not in (None, value) and not _OF_ONE_RUN.search(name):
            yield f"{name} becomes {new.settings[name]}, and was {value}"


def _lost_rows(old: Audit, new: Audit) -> Iterator[str]:
    """By layer and batch size, since the new release may ask with another key."""

    def tuned(audit: Audit) -> dict[tuple[str, str, int], bool]:
        found = audit_json(audit)
        moe = {(e["profile"], e["part"], e["key"]["token"]): bool(e["table"]) for e in found["moe_lookups"]}
        gemms = {
            (e["profile"], f"{e['role']} {e['layer']}", e["key"]["M"]): bool(e["table"]) for e in found["gemm_lookups"]
        }
        return moe | gemms

    before = tuned(old)
    lost = defaultdict(list)
    for (profile, layer, size), is_tuned in tuned(new).items():
        if before.get((profile, layer, size)) and not is_tuned:
            lost[profile, layer].append(str(size))
    for (profile, layer), sizes in lost.items():
        yield f"{profile}: {layer} had tuned rows at {', '.join(sizes)} tokens, and no longer finds them"


def _identity(finding: Finding) -> tuple[object, ...]:
    """Files move, and messages name the release."""
    about = (finding.facts.get(name) for name in ("profile", "stage", "variable", "path", "module"))
    return finding.kind, finding.file.rpartition("/")[2], finding.facts.get("needs", {}).get("name"), *about


def differences(old: Audit, new: Audit) -> Iterator[str]:
    known = set(map(_identity, old.findings))
    for finding in new.findings:
        if _identity(finding) not in known and finding.kind not in _COMPARED_BY_KEY:
            yield f"new {finding.kind}: {finding.message}"
    yield from _lost_rows(old, new)
    for before, after in zip(old.runs, new.runs, strict=False):
        was, now = (worst(audit.servers[run.profile.name]) for audit, run in ((old, before), (new, after)))
        if was != "does not start" and before.has_started and (now == "does not start" or not after.has_started):
            yield f"{after.profile.name}: its server started in the dry run, and no longer does"
        yield from (f"{after.profile.name}: {line}" for line in _of_a_profile(before, after))
