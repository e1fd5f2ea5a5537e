"""How far a healthy server that really speculates stays from the gate's limits, in ten runs with other prompts."""

import contextlib

from builder.gate.agreement import measure_agreement
from builder.gate.open_ended import SAMPLINGS
from builder.gate.sampling import measure_fit
from builder.support.parallel import in_parallel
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
    quantiles = ", ".join(f"{fit.quantile:.3f} in {fit.lowest:.3f} to {fit.highest:.3f}" for fit in fits)
    return f"{gaps}; quantile {quantiles}; {found.checks['accepts'].detail.rpartition('had ')[2]}"


def show_run(label, found):
    others = [f"{check.name}: {check.detail}" for check in found.checks.values() if check.result != "pass"]
    show(label, "; ".join(others) or margins(found), "every check passes", not others)


def runs_at(depth, speculating, plain):
    for seed in range(depth % 2, RUNS, 2):
        for container in (speculating, plain):
            container.set_faults()
        show_run(f"depth {depth}, seed {seed}", examine(speculating, plain, seed))
    for container in (speculating, plain):
        container.set_faults("fp8_activations")
    show_run(f"depth {depth}, with FP8 activations", examine(speculating, plain, depth))


def run(folder):
    with built(folder) as scenario, contextlib.ExitStack() as stack:
        pairs = []
        for depth in (4, 5):  # a server takes one core, so the two depths run side by side
            flags = [f"--speculative-num-steps={depth}", f"--speculative-num-draft-tokens={depth + 1}"]
            speculating = stack.enter_context(started(scenario, "cpu-speculation", *flags))
            pairs.append((depth, speculating, stack.enter_context(started(scenario, "cpu-no-speculation"))))
        in_parallel(lambda pair: runs_at(*pair), pairs, len(pairs))
