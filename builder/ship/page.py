"""A shipment as one HTML page that needs nothing else."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from builder.measure.compare import Comparison
from builder.measure.page import document, legend, sweep_charts
from builder.recipe.manifest import Manifest
from builder.recipe.upstreams import UPSTREAMS
from builder.ship import plan
from builder.ship.state import ShipStep

_STYLE = (
    "h2{margin-top:1.8em}td{vertical-align:top;overflow-wrap:anywhere}td:first-child,.status,.took{white-space:nowrap}"
    ".ok .status,.pass .status{color:#17692d}.fail{background:#fde3e0}.not-run,.warning{background:#fdf3d7}"
    ".planned,.skipped{color:#666}small{display:block;color:#555}summary{cursor:pointer;padding:.3em 0}"
)
Row = tuple[str, Sequence[str]]  # its class, and its cells as HTML


def _table(headings: Sequence[str], rows: Iterable[Row], status_at: int | None = None) -> str:
    def cells(texts: Sequence[str]) -> str:
        return "".join(f"<td{' class=status' * (place == status_at)}>{text}</td>" for place, text in enumerate(texts))

    head = f"<tr>{''.join(f'<th>{escape(each)}</th>' for each in headings)}</tr>" if headings else ""
    return (
        f"<table>{head}"
        + "".join(f'<tr class="{escape(kind)}">{cells(texts)}</tr>' for kind, texts in rows)
        + "</table>"
    )


def _with_details(summary: str, details: Iterable[str]) -> str:
    return escape(summary) + "".join(f"<small>{escape(line)}</small>" for line in details)


def _in_words(status: str) -> str:
    return {"planned": "not reached", "not-run": "not run"}.get(status, status)


def _time(step: ShipStep) -> str:
    taken = f"{step.seconds / 60:.0f} min" if step.seconds >= 120 else f"{step.seconds:.0f} s"
    return "" if step.status in ("planned", "skipped") else taken + ", earlier" * step.resumed


def _steps(steps: Sequence[ShipStep]) -> str:
    rows = (
        (
            s.status,
            [
                escape(s.title),
                _in_words(s.status),
                _with_details(s.summary, s.details),
                f"<span class=took>{_time(s)}</span>",
            ],
        )
        for s in steps
    )
    return _table(["step", "result", "", "took"], rows, 1)


def _contents(build: Mapping[str, Any], manifest: Manifest) -> Iterator[tuple[str, str, list[str]]]:
    labels = build["labels"]
    yield "image", build["digest"], []
    yield "base", build["base"]["image"], [build["base"]["digest"]]
    for name in UPSTREAMS:
        said = (labels.get(f"dayzero.{name}.{part}") for part in ("release", "commit", "from"))
        yield name, ", ".join(filter(None, said)), []
    for stage in build["stages"]:
        if stage["name"] not in (*UPSTREAMS, "base", "image", "lock", "gate", "dry run"):
            yield stage["name"], stage["summary"], stage["details"]
    if tables := json.loads(labels.get("dayzero.tables", "[]")):
        yield (
            "rows from",
            ", ".join(t["name"] + f" at {t.get('commit', '')[:12]}" * ("commit" in t) for t in tables),
            [],
        )
    for profile in manifest.profiles.values():
        yield f"serve {profile.name}", profile.layout, [" ".join(profile.server_args(manifest.model))]
    if accepted := manifest.accept.lines():
        yield "known gaps", f"{len(accepted)} are accepted", accepted


def _checks(gate: ShipStep) -> str:
    checks = gate.data["checks"]
    passed = sum(check["result"] == "pass" for check in checks)
    rows = ((c["result"], [escape(c["name"]), _in_words(c["result"]), escape(c["detail"])]) for c in checks)
    on = f", on {gate.data['hardware']['device']}" if gate.data["hardware"].get("device") else ""
    summary = escape(f"{gate.title}: {passed} of {len(checks)} pass{on}")
    return f"<details{' open' * (passed < len(checks))}><summary>{summary}</summary>{_table([], rows, 1)}</details>"


def _tuning(steps: Sequence[ShipStep], comparisons: Mapping[str, Comparison]) -> Iterator[str]:
    reports = {(step.name, step.profile): step.data for step in steps}
    for untuned in (step for step in steps if step.name == plan.BASELINE):
        yield f"<h3>{escape(str(untuned.profile))}</h3>"
        if (compared := comparisons.get(str(untuned.profile))) is None:
            yield f"<p>No comparison ({escape('not reached' if untuned.status == 'planned' else untuned.summary)}).</p>"
            continue
        yield legend(["untuned", "tuned"]) + sweep_charts([untuned.data, reports[plan.BENCH, untuned.profile]])
        yield "".join(f"<p><b>{escape(note)}</b></p>" for note in compared.notes)
        rows = ((row.verdict, list(map(escape, row.cells()))) for row in compared.rows)
        yield _table(["measure", "untuned", "tuned", "change (95% interval)", "verdict"], rows)


def _figures(report: Mapping[str, Any]) -> dict[str, str]:
    single = report["single_stream"]
    knee = report["knee"]
    figures = {"single stream, tok/s": f"{single['tokens_per_second']:.1f}"} if single else {}
    if report["sweep"]:
        figures["at the knee, tok/s/node"] = (
            f"{knee['tokens_per_second']:.0f} at {knee['rate']:g} rps" if knee else "no knee"
        )
    for point in report["sweep"]:
        wait = "no reply" if point["ttft"]["p95"] is None else f"TTFT p95 {point['ttft']['p95']:.2f} s"
        figures[f"{point['rate']:g} rps, tok/s/node"] = f"{point['tokens_per_second']:.0f} ({wait})"
    return figures


def _profiles(benches: Sequence[ShipStep], manifest: Manifest) -> str:
    if not benches:
        return "<p>Not measured.</p>"
    labels = [f"{step.profile} ({manifest.profiles[str(step.profile)].layout})" for step in benches]
    figures = [_figures(step.data) for step in benches]
    names = dict.fromkeys(name for each in figures for name in each)
    rows = (("", [escape(name), *(each.get(name, "not run") for each in figures)]) for name in names)
    return legend(labels) + sweep_charts([step.data for step in benches]) + _table(["measure", *labels], rows)


def _headline(manifest: Manifest, steps: Sequence[ShipStep]) -> tuple[str, str]:
    if steps[-1].status == "ok":
        return f"{manifest.name} is released", steps[-1].summary
    reached = [step for step in steps if step.status not in ("planned", "skipped")]
    if reached and reached[-1].status in ("fail", "not-run"):
        last = reached[-1]
        return (
            f"{manifest.name} is not released",
            f"It stopped at {last.title} ({_in_words(last.status)}): {last.summary}",
        )
    return f"{manifest.name} is not released", "The run was interrupted."


def ship_page(manifest: Manifest, steps: Sequence[ShipStep], comparisons: Mapping[str, Comparison]) -> str:
    def finished(*names: str) -> list[ShipStep]:
        return [step for step in steps if step.name in names and step.data]

    headline, cause = _headline(manifest, steps)
    parts = [
        f"<p>{escape(cause)}</p><p>{escape(manifest.model)} on {manifest.gpu}</p>",
        "<h2>Steps</h2>",
        _steps(steps),
    ]
    if builds := finished(plan.BUILD, plan.REBUILD):
        contents = _contents(builds[-1].data, manifest)
        rows = (("", [escape(name), _with_details(words, details)]) for name, words, details in contents)
        parts += ["<h2>In the image</h2>", _table([], rows)]
    if gates := finished(plan.QUICK_GATE, plan.FULL_GATE):
        parts += ["<h2>Checks</h2>", *map(_checks, gates)]
    parts += ["<h2>Tuned against untuned</h2>", *_tuning(steps, comparisons)]
    parts += ["<h2>Profiles</h2>", _profiles(finished(plan.BENCH), manifest)]
    for step in finished(plan.EVAL):
        scores = ([r["task"], r["metric"], f"{r['score']:.3f}", str(r["questions"])] for r in step.data["results"])
        rows = (("", list(map(escape, cells))) for cells in scores)
        parts += ["<h2>Accuracy</h2>", _table(["task", "metric", "score", "questions"], rows)]
    return document(headline, "".join(parts), _STYLE)
