"""The checks on tokens at the size that a GPU gets, on a made-up model with more and more noise."""

from collections import Counter

from builder.gate.agreement import noise_of
from builder.gate.workload import ON_A_GPU
from builder.support.verdicts import overall
from tests.benchmarks.measuring import show
from tests.helpers.noisy_model import SAMPLING_FAULTS, NoisyModel

HEALTHY_RUNS, FAULTY_RUNS = 40, 10
GREEDY_TOKENS = (ON_A_GPU.singly + ON_A_GPU.batched) * ON_A_GPU.greedy_tokens
SAMPLED_TOKENS = ON_A_GPU.sampled * ON_A_GPU.sampled_tokens


def run(folder):
    for noise in (0.03, 0.1, 0.2, 0.3):
        disagreement = noise_of([NoisyModel(noise, 0).reply(GREEDY_TOKENS)]).disagreement
        print(f"logits off by {noise}: the plain server ranks {disagreement:.1%} of its own tokens lower")
        runs = [NoisyModel(noise, seed).judged(GREEDY_TOKENS, SAMPLED_TOKENS) for seed in range(HEALTHY_RUNS)]
        verdicts = Counter(overall([check.result for check in checks]) for checks in runs)
        show("  healthy runs", dict(verdicts), "none fails", not verdicts["fail"])
        for one_in in (30, 100, 1000):
            runs = [NoisyModel(noise, seed).judged(GREEDY_TOKENS, 0, 1 / one_in) for seed in range(FAULTY_RUNS)]
            caught = sum(agrees.result == "fail" for agrees, _ in runs)
            show(f"  runs that fail with 1 wrong token in {one_in}", f"{caught} of {FAULTY_RUNS}")
        for fault, change in SAMPLING_FAULTS.items():
            runs = [NoisyModel(noise, seed).judged(2000, SAMPLED_TOKENS, 0, change) for seed in range(FAULTY_RUNS)]
            verdicts = Counter(sampling.result for _, sampling in runs)
            show(f"  runs with {fault}", dict(verdicts))
