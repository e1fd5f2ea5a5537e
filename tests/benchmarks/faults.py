"""Faults put into a server that really speculates, and the checks that fail for each."""

from unittest import mock

from builder.gate import workload
from tests.benchmarks.measuring import show
from tests.benchmarks.real_servers import built, examine, quietly, started
from tests.benchmarks.speculation import show_run
from tests.helpers.repos import write_files

AGREES = "agrees-with-no-speculation"
# Each is a function of tests/e2e/site/cpu_kernels/faults.py, with the checks that must fail.
FAULTS = {
    "unverified_from 4": ["accepts", AGREES],
    "positions_off_from 4": [AGREES],
    "stale_after_a_rejection": [AGREES],
    "neighbours_cache_in_a_batch": [AGREES],
    "lost_values_past_a_chunk": [AGREES],
    "first_chunk_forgotten": ["long-context"],
    "temperature_ignored": ["sampling"],
    "top_p_ignored": ["sampling"],
}
# A rare fault needs many tokens. This is about a quarter of what a GPU gets, in one batch to save time.
FOR_RARE_FAULTS = workload.ON_A_CPU._replace(singly=0, batched=24, greedy_tokens=112, sampled=2, sampled_tokens=8)
RARE = {"wrong_drafts 50": [AGREES], "wrong_drafts 200": []}


def show_fault(label, found, expected):
    failed = found.having("fail")
    target = f"fails {', '.join(expected)}" if expected else None
    show(label, f"fails {', '.join(failed) or 'nothing'}", target, set(expected) <= set(failed))
    for kind in dict.fromkeys([*failed, *(expected or [AGREES])]):
        print(f"    {kind}: {found.checks[kind].detail}", flush=True)


def build_without_the_sampling_patch(scenario):
    name = f"{scenario.docker.name}-stock"
    recipe = f'extends = "{scenario.docker.name}"\nbase.image = "{scenario.base}"\nsglang.skip_patches = ["0003"]\n'
    write_files(scenario.folder, {f"manifests/{name}.toml": recipe})
    scenario.docker.adopt_manifest(name)
    with quietly():
        scenario.run("dayzero", "build", name, "--load")
    return f"localhost/dayzero:{name}"


def run(folder):
    with built(folder) as scenario, started(scenario, "cpu-no-speculation") as plain:
        with started(scenario, "cpu-speculation") as speculating:
            show_run("no fault", examine(speculating, plain))
            for fault, expected in FAULTS.items():
                speculating.set_faults(fault)
                show_fault(fault, examine(speculating, plain), expected)
            with mock.patch.object(workload, "ON_A_CPU", FOR_RARE_FAULTS):
                for fault, expected in RARE.items():
                    speculating.set_faults(fault)
                    show_fault(fault, examine(speculating, plain), expected)

        stock = build_without_the_sampling_patch(scenario)
        with started(scenario, "cpu-speculation", "--tool-call-parser", "mistral", image=stock) as speculating:
            found = examine(speculating, plain)
            show_fault("without patch 0003, and with another model's parser", found, ["sampling", "chat"])
