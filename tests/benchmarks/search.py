"""The search in simulation, and on a server that really speculates on the CPU."""

import json
import math
import random
import statistics

from builder.support.statistics import ratio_interval
from tests.benchmarks.measuring import show
from tests.benchmarks.real_servers import built, quietly
from tests.helpers import simulated_search as simulated

SEEDS = range(1_000_000, 1_001_000)  # the constants were chosen on those below 1,000
DEPTHS = (1, 3, 5)
WORKLOAD = ("--input-tokens=64", "--output-tokens=24")
REQUESTS_IN_THE_SWEEP = 12


def share(values):
    return statistics.fmean(list(values))


def grid_is_near(run, measurements, chance):
    noise = simulated.NOISE / math.sqrt(measurements)
    return run.is_near_the_best(max(run.speeds, key=lambda name: run.speeds[name] * chance.lognormvariate(0, noise)))


def in_simulation():
    for speeds in (simulated.layouts_depths_and_flags, simulated.spread_evenly):
        runs = [simulated.searched(speeds, seed) for seed in SEEDS]
        near = share(run.is_near_the_best(run.conclusion.leader) for run in runs)
        show(f"{speeds.__name__}: the leader is within 2% of the best", f"{near:.1%}", "95%", near >= 0.95)
        show(
            "  and so is the profile that --write leaves",
            f"{share(run.is_near_the_best(run.chosen) for run in runs):.1%}",
        )
        cost = share(run.share_of_a_grid() for run in runs)
        show(
            f"  node time, of a grid with {simulated.GRID_MEASUREMENTS} measurements each",
            f"{cost:.0%}",
            "a third",
            cost <= 1 / 3,
        )
        chance = random.Random(0)
        enough = next(n for n in range(4, 1000, 4) if share(grid_is_near(run, n, chance) for run in runs) >= near)
        show(
            f"  of the shortest grid that is as often near ({enough} each)",
            f"{share(run.share_of_a_grid(enough) for run in runs):.0%}",
        )
    for start_noise in (0, 0.04):
        claims = share(
            simulated.searched(simulated.all_alike, seed, start_noise).conclusion.is_winner for seed in SEEDS
        )
        show(
            f"all alike, {start_noise:.0%} more noise for each start: a gain is claimed",
            f"{claims:.1%}",
            "under 5%",
            claims < 0.05,
        )


def swept(scenario, depth):
    """Tokens a second for each request, by `bench` alone."""
    name = f"depth-{depth}"
    speculation = f"{{ steps = {depth}, draft_tokens = {depth + 1} }}"
    manifest = scenario.folder / f"manifests/{name}.toml"
    manifest.write_text(f'extends = "{scenario.docker.name}"\nprofiles.cpu-speculation.speculation = {speculation}\n')
    options = ["--workload=single-stream", f"--requests={REQUESTS_IN_THE_SWEEP}", *WORKLOAD, f"--out={name}"]
    scenario.run(
        "dayzero", "bench", name, "--profile=cpu-speculation", f"--image=docker-daemon:{scenario.image}", *options
    )
    point = json.loads((scenario.folder / name / "bench.json").read_text())["single_stream"]
    return [point["output_tokens"] / point["requests"] / seconds for seconds in point["samples"]["seconds"]]


def on_the_cpu(folder):
    with built(folder) as scenario:
        with quietly():
            options = ["--profile=cpu-speculation", f"--depths={','.join(map(str, DEPTHS))}", "--requests=1", *WORKLOAD]
            report = scenario.report("search", "search", *options)
        show("the search", f"{report['summary']}; {report['server_starts']} starts, {report['node_seconds']} s")
        with quietly():
            sweep = {f"depth {depth}": swept(scenario, depth) for depth in DEPTHS}
    for each in report["candidates"]:
        show(
            f"  {each['name']}: tok/s in the search, in the sweep",
            f"{each['tokens_per_second']:.2f}, {statistics.geometric_mean(sweep[each['name']]):.2f}",
        )
    best = max(sweep, key=lambda name: statistics.geometric_mean(sweep[name]))
    agrees = (
        report["leader"] == best or ratio_interval(sweep[best], sweep[report["leader"]], 0.95, paired=True).low <= 1
    )
    show("the sweep's best", best, "the leader, or within the noise of it", agrees)


def run(folder):
    on_the_cpu(folder)
    in_simulation()
