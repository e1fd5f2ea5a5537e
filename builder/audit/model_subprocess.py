"""Building the model with sglang's own code in a subprocess; run as a script, this is that subprocess."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from builder.patches.patched_tree import PatchedTree
from builder.proofs.model_probe import Layer, Model, NotUnderstood, Prober
from builder.proofs.quark import completed_quark
from builder.support import process
from builder.support.context import Context

_TIME_LIMIT_SECONDS = 300


def probe(
    source: PatchedTree, config: Mapping[str, Any], gpu: str, with_draft: bool, context: Context
) -> dict[str, Any]:
    """For "target", and perhaps "draft": the built model, or why it could not be built."""
    roles = ["target", "draft"][: 1 + with_draft]
    with context.cache.scratch() as folder, context.progress.task("building the model's layers"):
        source.tree.copy_to(folder, source.changes)
        command: process.Command = [
            sys.executable,
            "-m",
            "builder.audit.model_subprocess",
            folder / source.tree.upstream.package,
            gpu,
            *roles,
        ]
        finished = process.run(command, cwd=folder, stdin=json.dumps(config).encode(), timeout=_TIME_LIMIT_SECONDS)
    if finished.returncode != 0:
        return dict.fromkeys(roles, " ".join(finished.last_lines(1)) or "it ran out of time")
    return dict(json.loads(finished.stdout.rpartition("\n")[2]))


def model_from(value: Mapping[str, Any]) -> Model:
    return Model(**{**value, "layers": {name: Layer(**layer) for name, layer in value["layers"].items()}})


def _main(package: str, gpu: str, *roles: str) -> None:
    config = completed_quark(json.load(sys.stdin))
    results: dict[str, Any] = {}
    prober = Prober(Path(package), gpu)
    for role in roles:
        try:
            model = prober.build(config, draft=role == "draft")
            fused = {name: parts for name, parts in model.fused_projections.items() if isinstance(parts, list)}
            results[role] = {
                **vars(model),
                "fused_projections": fused,
                "layers": {name: asdict(layer) for name, layer in model.layers.items()},
            }
        except NotUnderstood as error:
            results[role] = str(error)
    sys.stdout.write("\n" + json.dumps(results))


if __name__ == "__main__":
    _main(*sys.argv[1:])
