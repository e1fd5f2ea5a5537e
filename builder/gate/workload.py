"""How much the gate asks a server to generate."""

from typing import NamedTuple

from builder.runners.server.client import Server


class GateWorkload(NamedTuple):
    timed_tokens: int  # in each reply that is timed
    timed_rounds: int
    singly: int  # greedy open-ended replies, one at a time
    batched: int  # and in one batch
    greedy_tokens: int
    sampled: int  # sampled replies, in one batch
    sampled_tokens: int
    soak_tokens: tuple[int, ...]


ON_A_GPU = GateWorkload(
    timed_tokens=256,
    timed_rounds=4,
    singly=8,
    batched=32,
    greedy_tokens=256,
    sampled=16,
    sampled_tokens=192,
    soak_tokens=(32, 64, 128, 256, 512),
)
# A CPU is a hundred times slower, and a run on one releases nothing.
ON_A_CPU = GateWorkload(
    timed_tokens=32,
    timed_rounds=1,
    singly=2,
    batched=8,
    greedy_tokens=48,
    sampled=8,
    sampled_tokens=40,
    soak_tokens=(8, 16, 32),
)


def workload_for(server: Server) -> GateWorkload:
    return ON_A_CPU if server.is_on_cpu() else ON_A_GPU
