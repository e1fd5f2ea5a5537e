"""A rebase and a status matrix as Markdown."""

from collections.abc import Mapping, Sequence

from builder.patches.merge.outcome import PatchReport
from builder.support.markdown import escape, table


def matrix_rows(reports: Mapping[str, Sequence[PatchReport]]) -> tuple[list[str], list[list[str]]]:
    """The patches' names, and a row for each upstream ref, since releases soon outnumber patches."""
    names = list(dict.fromkeys(entry["name"] for report in reports.values() for entry in report))
    states = {ref: {entry["name"]: state_word(entry) for entry in report} for ref, report in reports.items()}
    return names, [[ref, *(by_name.get(name, "") for name in names)] for ref, by_name in states.items()]


def matrix_markdown(reports: Mapping[str, Sequence[PatchReport]]) -> str:
    names, rows = matrix_rows(reports)
    return table(["upstream", *names], rows)


def state_word(entry: PatchReport) -> str:
    words: list[str] = [entry["state"]]
    if entry["review"]:
        words.append("(review)")
    proof = entry["proof"]
    if proof and entry["state"] in ("applies", "rebased") and "not-run" in proof.values():
        words.append("(proof not run)")
    return " ".join(words)


def conflict_lines(entry: PatchReport) -> list[str]:
    return [f"{each['path']}: {each['why']}" for each in entry.get("files", ()) if each["state"] == "conflict"]


def rebase_markdown(
    title: str,
    moves: Sequence[str],
    patches: Sequence[PatchReport],
    notes: Sequence[str],
    to_review: Sequence[str] = (),
    behaviour: Sequence[str] = (),
) -> str:
    def proof(entry: PatchReport) -> str:
        verdicts = entry["proof"]
        return f"{verdicts['before']} without, {verdicts['after']} with" if verdicts else "none"

    def bullets(lines: Sequence[str]) -> str:
        return "".join(f"- {escape(line)}\n" for line in lines)

    words = {"upstream": "retired", "rebased": "refreshed", "applies": "unchanged"}
    rows = [[e["name"], words.get(e["state"], e["state"]), proof(e), e["evidence"]] for e in patches]
    review = [*to_review, *(f"{entry['name']}: {line}" for entry in patches for line in entry["review"])]
    stuck = [f"{entry['name']}: {line}" for entry in patches for line in conflict_lines(entry)]
    review += [
        f"{e['name']}: not merged, since this source lacks them: {', '.join(e['absent'])}"
        for e in patches
        if e["absent"]
    ]
    sections = [
        f"# {escape(title)}\n",
        bullets(moves),
        table(["patch", "result", "proof", "evidence"], rows) if rows else "",
    ]
    sections += [
        f"## In conflict\n\n{bullets(stuck)}" if stuck else "",
        f"## What will behave differently\n\n{bullets(behaviour)}" if behaviour else "",
        f"## To review\n\n{bullets(review)}" if review else "",
        f"## Notes\n\n{bullets(notes)}" if notes else "",
    ]
    return "\n".join(filter(None, sections))
