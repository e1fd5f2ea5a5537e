"""The audit's speed and its agreement with the compiler, and how `moe check` grows."""

import os

from tests.benchmarks.measuring import command, median_time, show, timed
from tests.helpers import models, releases, tables
from tests.helpers.verdicts import kernel_verdicts


def run(folder):
    os.environ["DAYZERO_MIRROR"] = str(releases.mirror_of(folder / "mirror", "0.5.14"))
    model = models.write_model(folder / "glm", models.GLM)

    def audit():
        command("audit", model, "--static", "--offline", codes=(1,))

    cold, warm = timed(audit), median_time(audit, 3)
    show("audit --static of GLM-5.2, cold and warm", f"{cold:.1f} s, {warm:.2f} s", "warm under 5 s", warm < 5)

    seconds = {}
    for count in (10_000, 100_000):
        rows = (
            tables.row(token=1 << index % 16, model_dim=1 + index // 16, us=1 + index / 1000) for index in range(count)
        )
        (folder / "big.csv").write_text(tables.table(*rows))
        seconds[count] = median_time(lambda: command("moe", "check", folder / "big.csv", "--offline"), 3)
    show("moe check, 100,000 rows", f"{seconds[100_000]:.1f} s", "under 5 s", seconds[100_000] < 5)
    growth = seconds[100_000] / seconds[10_000]
    show("  beside 10,000 rows", f"{growth:.1f}x the time", "linear: at most 12x", growth <= 12)

    for release in ("0.5.14", "0.5.17"):
        verdicts = kernel_verdicts(release)
        differing = [kernel for kernel, (ours, theirs) in verdicts.items() if ours != theirs]
        counts = f"{len(verdicts) - len(differing)} of {len(verdicts)} agree; {sum(ours for ours, _ in verdicts.values())} are CUDA-only"
        show(f"kernel verdicts beside the compiler's, {release}", counts, "all", not differing)
        for kernel in differing:
            show(f"  {kernel}", verdicts[kernel])
