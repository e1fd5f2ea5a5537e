"""Real servers in containers, with and without speculation, and the gate's checks on their tokens."""

import contextlib
import io
import os
from typing import NamedTuple

from builder.gate import full
from builder.gate.chat import check_chat
from builder.image.requirements.servers import GateServer
from builder.recipe.manifest import Limits
from builder.runners.server.client import Server
from tests.e2e.scenario import scenario_in

_LIMITS = Limits(long_context_words=80)
_PATIENCE = 3600
_ABOUT_SPEED = ("on-gpu", "step-time", "not-slower")


class Examined(NamedTuple):
    checks: dict  # of the server that speculates, by kind
    replies: list
    noise: object

    def having(self, result):
        return [kind for kind, check in self.checks.items() if check.result == result]


def quietly():
    """The scenario shows each command, which would bury the figures."""
    return contextlib.redirect_stdout(io.StringIO())


class Container:
    def __init__(self, scenario, name, url):
        self._scenario, self._name, self.server = scenario, name, Server(url, _PATIENCE)

    def set_faults(self, *faults):
        """Functions of cpu_kernels/faults.py. The prefix cache is emptied too."""
        write = ["bash", "-c", 'printf "%s" "$0" >/tmp/faults', "\n".join(faults)]
        self._scenario.docker("exec", self._name, *write)
        self.server.flush_cache()


@contextlib.contextmanager
def built(folder):
    release = os.environ.get("DAYZERO_TEST_RELEASE", "0.5.23")
    print(f"sglang {release}, SmolLM2-135M", flush=True)
    with contextlib.ExitStack() as stack:
        with quietly():
            scenario = stack.enter_context(scenario_in(folder, release))
            scenario.build()
        yield scenario


@contextlib.contextmanager
def started(scenario, profile, *arguments, image=None):
    with contextlib.ExitStack() as stack:
        with quietly():
            name, url = stack.enter_context(scenario.served(profile, *arguments, image=image))
        yield Container(scenario, name, url)
        with quietly():
            stack.close()


def examine(speculating, plain, seed=0):
    """As the gate examines them, but for the soak and the logs."""
    depth = full.depth_of(speculating.server)
    deep = full.observe("deep", speculating.server, [depth], _LIMITS, is_gated=True, seed=seed)
    deep.checks.append(check_chat("deep/chat", speculating.server))
    baseline = full.observe("plain", plain.server, [0], _LIMITS, is_gated=False, to_score=[deep], seed=seed)
    assert [check for check in baseline.checks if check.result == "fail"] == []
    checks = [*deep.checks, *full.comparisons(deep, GateServer(depth, is_gated=True, is_soaked=False), {0: baseline})]
    by_kind = {check.name.removeprefix("deep/"): check for check in checks}
    on_tokens = {kind: check for kind, check in by_kind.items() if not kind.startswith(_ABOUT_SPEED)}
    return Examined(on_tokens, deep.open_ended, baseline.noise)
