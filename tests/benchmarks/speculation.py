"""How far a healthy server that really speculates stays from the gate's limits, in ten runs with other prompts."""

from builder.gate.agreement import measure_agreement
from builder.gate.open_ended import SAMPLINGS
from builder.gate.sampling import measure_fit
from tests.benchmarks.measuring import show
from tests.benchmarks.real_servers import built, examine, started

RUNS = 10


def margins(found):
    def largest_gap(is_alone):
        replies = [
            reply for reply in found.replies if (reply.request.how in ("alone", "after a long prompt")) == is_alone
        ]
        return measure_agreement(replies, found.noise).largest.nats

    fits = [measure_fit(found.replies, sampling, found.noise) for sampling in SAMPLINGS]
    gaps = f"gap {largest_gap(True):.2f} singly, {largest_gap(False):.2f} batched, of {found.noise.gap_limit:.2f}"
    shifts = ", ".join(f"{fit.shift:+.3f} of {fit.shift_limit:.3f}" for fit in fits)
    return f"{gaps}; quantile {shifts}; {found.checks['accepts'].detail.rpartition('had ')[2]}"


def show_run(label, found):
    others = [f"{check.name}: {check.detail}" for check in found.checks.values() if check.result != "pass"]
    show(label, "; ".join(others) or margins(found), "every check passes", not others)


def run(folder):
    with (
        built(folder, "0.5.14") as road,
        started(road, "cpu-speculation") as speculating,
        started(road, "cpu-no-speculation") as plain,
    ):
        for seed in range(RUNS):
            for container in (speculating, plain):
                container.set_faults()
            show_run(f"seed {seed}", examine(speculating, plain, seed))
        for container in (speculating, plain):
            container.set_faults("fp8_activations")
        show_run("with FP8 activations", examine(speculating, plain))
