"""The statistics of the checks on tokens. `nox -s benchmark -- noise` has the long form."""

import math
import random

import pytest

from builder.gate import prompts
from builder.gate.acceptance import check_accepts
from builder.gate.agreement import check_agreement, noise_of
from builder.gate.open_ended import OpenEndedReply, OpenEndedRequest
from builder.recipe.manifest import Limits
from builder.runners.server.client import Reply
from builder.runners.server.logprobs import GREEDY, Completion
from builder.support.statistics import binomial_tail
from tests.helpers.noisy_model import SAMPLING_FAULTS, NoisyModel

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("noise", [0, 0.03, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_server_passes_however_noisy_its_model(noise, seed):
    assert [check.result for check in NoisyModel(noise, seed).judged(1500, 1000)] == ["pass", "pass"]


def test_the_limit_follows_the_noise_of_the_server_without_speculation():
    noisy_replies = [NoisyModel(0.3, 0).reply(1500)]
    quiet, noisy = (noise_of([NoisyModel(noise, 1).reply(1500)]) for noise in (0.01, 0.3))
    assert check_agreement("x", noisy_replies, quiet).result == "fail"
    assert check_agreement("x", noisy_replies, noisy).result == "pass"


def test_one_wrong_token_in_two_hundred_fails():
    agrees, _ = NoisyModel(0.03, 0).judged(1500, 0, wrong_share=1 / 200)
    assert agrees.result == "fail" and "tokens are not the target's" in agrees.detail


def test_an_outlier_without_speculation_does_not_hide_many_wrong_tokens():
    model = NoisyModel(0.03, 0)
    noise = noise_of([model.reply(1500)])._replace(largest=30)
    agrees = check_agreement("x", [model.reply(1500, wrong_share=0.05)], noise)
    assert agrees.result == "fail" and "far more than without speculation" in agrees.detail


def test_a_scorer_that_disagrees_with_itself_passes_nothing():
    checks = NoisyModel(2, 0, verify_noise=1).judged(500, 500)
    assert [check.result for check in checks] == ["not-run", "not-run"]
    assert all("cannot judge tokens" in check.detail for check in checks)


@pytest.mark.parametrize("fault", SAMPLING_FAULTS)
def test_a_setting_that_is_ignored_fails(fault):
    assert NoisyModel(0.03, 0).judged(500, 1500, change_sampling=SAMPLING_FAULTS[fault])[1].result == "fail"


def test_replies_too_predictable_to_show_greedy_verification_are_no_pass():
    assert NoisyModel(0.03, 0, spacing=40).judged(200, 200)[1].result == "not-run"


def accepts(histogram):
    easy = Reply("", {"spec_verify_ct": 60, "spec_correct_drafts_histogram": [0, 0, 0, 0, 10, 50]}, 0, ((0, 256),))
    open_ended = OpenEndedReply(OpenEndedRequest("", 0, GREEDY, "alone"), Completion([], [], histogram, []))
    return check_accepts("x", [easy], [open_ended], 5, Limits())


@pytest.mark.parametrize(
    ("histogram", "unverified"),
    [
        ([70, 40, 30, 0, 0, 90], 4),
        ([70, 40, 30, 25, 0, 80], 5),
        ([0, 0, 0, 0, 0, 400], 1),
        ([70, 40, 30, 2, 0, 3], None),
    ],
)
def test_a_depth_that_many_steps_reach_must_reject_some(histogram, unverified):
    check = accepts(histogram)
    assert check.result == ("fail" if unverified else "pass")
    assert (f"draft {unverified} was never rejected" in check.detail) == bool(unverified)


def test_rejections_that_are_rare_by_chance_do_not_fail():
    rng = random.Random(0)
    for _ in range(300):
        rejected, histogram = rng.uniform(0.02, 0.5), [0] * 6
        for _ in range(rng.choice([100, 400])):
            histogram[next((depth for depth in range(5) if rng.random() < rejected * 0.85**depth), 5)] += 1
        assert accepts(histogram).result == "pass", histogram


def test_the_binomial_tail_is_the_exact_sum():
    rng = random.Random(0)
    for _ in range(100):
        trials, share = rng.randint(1, 60), rng.uniform(0.01, 0.99)
        least = rng.randint(0, trials)
        terms = (math.comb(trials, k) * share**k * (1 - share) ** (trials - k) for k in range(least, trials + 1))
        assert binomial_tail(least, trials, share) == pytest.approx(sum(terms))


def test_open_ended_prompts_differ_within_a_run_and_between_seeds():
    first, second = (prompts.open_ended(44, random.Random(seed)) for seed in (0, 1))
    assert len(set(first)) >= 40 and len(set(first) & set(second)) < 20
