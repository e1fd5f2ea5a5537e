import random
import time

import pytest

from builder.gate import speed
from builder.gate.acceptance import check_accepts
from builder.gate.replies import flaw_of
from builder.recipe.manifest import Limits
from builder.runners.server.client import Reply, Server, request_body
from tests.helpers.scripted_server import scripted

pytestmark = pytest.mark.quick


def reply(seconds, steps=50, text="", **meta):
    return Reply(text, {"spec_verify_ct": steps, **meta}, 0, ((1, 1), (1 + seconds, 256)))


def test_a_wide_interval_is_never_a_pass():
    rng, steady = random.Random(0), [reply(1)] * 32
    for _ in range(200):
        wild = [reply(1.6 * rng.lognormvariate(0, rng.uniform(0.1, 0.8))) for _ in range(32)]
        assert speed.check_not_slower("x", wild, steady, "plain").result != "pass"
    assert speed.check_not_slower("x", [reply(0.1), reply(10)] * 16, steady, "plain").result == "not-run"


def test_replies_that_were_not_streamed_are_not_timed():
    checks = [speed.check_step_time("x", [reply(0)], Limits()), speed.check_steady("x", [reply(0)])]
    assert [check.result for check in checks] == ["not-run", "not-run"]


@pytest.mark.parametrize(("steps", "result"), [(55, "pass"), (64, "not-run"), (255, "fail")])
def test_without_a_histogram_only_a_long_accept_length_shows_the_fourth_draft(steps, result):
    assert check_accepts("x", [reply(1, steps)], [], 5, Limits()).result == result


@pytest.mark.parametrize(
    "text",
    [
        ", ".join(map(str, range(1000, 1100))),
        "]\n\n# " + "-" * 78 + "\n" + "".join(f"{' ' * 16}x = {n}\n" for n in range(20)),
        "".join(f"{n} x 10 = {n}0\n" for n in range(30)) + "\ufffd",
    ],
)
def test_ordinary_text_has_no_flaw(text):
    assert flaw_of(reply(1, text=text)) is None


def test_the_client_reports_the_scripts_times():
    with scripted(first_token_seconds=0.01, step_seconds=0.5, steps_a_chunk=1) as url:
        timed = Server(url).generate(request_body("a", 5))
    assert (timed.time_to_first_token, timed.decode_rate) == (pytest.approx(0.01), pytest.approx(2))
    assert timed.token_gaps() == pytest.approx([0.5] * 4)


def test_on_the_real_clock_a_reply_lies_between_the_servers_wait_and_the_callers():
    with scripted(first_token_seconds=0.05, step_seconds=0.01, steps_a_chunk=1, tells_time=False) as url:
        before = time.perf_counter()
        timed = Server(url).generate(request_body("a", 11))
        elapsed = time.perf_counter() - before
    assert timed.time_to_first_token >= 0.05 and 0.15 <= timed.time_to_first_token + timed.decode_seconds <= elapsed
