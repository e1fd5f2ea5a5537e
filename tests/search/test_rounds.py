"""The pure search, on made-up servers. Its constants were chosen on seeds below 1,000."""

import math
import random
import statistics

import pytest

from builder.search.knee import LatencyLimit, knees
from builder.search.page import frontier
from builder.search.rounds import CHECK, PAIR, TUNE, Conclusion, Race, ServerTrial, TrialResult, next_step
from tests.helpers.simulated_search import all_alike, layouts_depths_and_flags, searched, spread_evenly

pytestmark = pytest.mark.quick
SEEDS = range(100_000, 100_150)


@pytest.mark.parametrize("speeds", [layouts_depths_and_flags, spread_evenly])
def test_the_leader_is_within_two_percent_of_the_best_for_a_third_of_a_grid(speeds):
    runs = [searched(speeds, seed) for seed in SEEDS]
    assert statistics.fmean(run.is_near_the_best(run.conclusion.leader) for run in runs) >= 0.95
    assert statistics.fmean(run.share_of_a_grid() for run in runs) <= 1 / 3


@pytest.mark.parametrize("start_noise", [0, 0.04])
def test_with_no_real_difference_it_seldom_claims_a_gain_though_each_start_has_its_own_luck(start_noise):
    runs = [searched(all_alike, seed, start_noise) for seed in SEEDS]
    assert statistics.fmean(run.conclusion.is_winner for run in runs) < 0.05


def apart(chance):
    return [1.0, 2.0, 1.5, 0.7]


def test_a_wrong_candidate_cannot_win_and_the_gain_is_of_fresh_starts_alone():
    run = searched(apart, 1, wrong=["1"])
    assert run.chosen == "2" and run.conclusion.gain.low < 1.5 < run.conclusion.gain.high
    order = [result.trial.candidate for result in run.results if result.trial.stage.startswith(PAIR)]
    assert order == ["2", "0", "0", "2", "2", "0"]
    assert searched(apart, 1, wrong=["1", "2"]).conclusion == Conclusion("0")


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_to_its_budget_and_repeats_no_trial(seed):
    budget = random.Random(seed).uniform(600, 30_000)
    run = searched(spread_evenly, seed, budget=budget)
    assert run.seconds <= budget and len({result.trial for result in run.results}) == len(run.results)
    assert run.conclusion.gain or not run.conclusion.is_winner
    assert run.conclusion.ran_out == (budget < 4920), "two short trials, the check and three pairs take that long"


def test_a_small_budget_still_confirms_a_winner_among_those_that_it_could_try():
    run = searched(apart, 1, budget=5000)
    assert run.chosen == "1" and {result.trial.candidate for result in run.results} == {"0", "1"}


def first_round(*speeds):
    return [
        TrialResult(ServerTrial(str(n), "round 1", 3), (speed, speed * 1.01, speed), 4, 1)
        for n, speed in enumerate(speeds)
    ]


def test_an_untuned_candidate_that_is_somewhat_behind_is_tuned_with_the_present_one_and_measured_anew():
    results = first_round(100, 80, 50, 130)
    names = ["0", "1", "2", "3"]
    assert next_step(Race(names, "0"), results) == [ServerTrial("3", CHECK)]
    race = Race(names, "0", to_tune=["0", "2"])
    assert next_step(race, results) == [ServerTrial("0", TUNE)]
    results.append(TrialResult(ServerTrial("0", TUNE)))
    assert next_step(race, results) == [ServerTrial("3", "round 2", 9), ServerTrial("0", "round 2", 9)]


def test_where_the_present_profile_fails_the_leader_wins_with_no_gain():
    results = [
        TrialResult(ServerTrial("0", "round 1", 3), failure="it stops"),
        *first_round(1, 50, 90)[1:],
        TrialResult(ServerTrial("2", CHECK)),
    ]
    assert next_step(Race(["0", "1", "2"], "0"), results) == Conclusion("2", is_winner=True)


def queue(capacity, chance):
    """Latency rises without bound as the rate nears the capacity, and is at the limit at four fifths of it."""

    def run(rate):
        wait = 1 / (1 - rate / capacity) * chance.lognormvariate(0, 0.1) if rate < capacity else 60
        return {"rate": rate, "success_rate": 1, "ttft": {"p95": wait}, "tokens_per_second": 1000 * min(rate, capacity)}

    return run


@pytest.mark.parametrize("capacity", [0.1, 0.9, 1.3, 2.6, 40])
def test_the_knee_is_found_from_far_away(capacity):
    found = knees(queue(capacity, random.Random(1)), LatencyLimit(5), 1, 9, (0.03, 300))
    assert len(found) == 9
    assert math.isclose(statistics.fmean(knee.tokens_per_second for knee in found), 800 * capacity, rel_tol=0.04)


def test_a_server_that_never_meets_the_limit_has_no_knee():
    assert knees(queue(1, random.Random(1)), LatencyLimit(0.5), 1, 3, (0.03, 300)) == []


def test_the_frontier_has_the_points_that_none_beats_in_both():
    assert frontier([(30, 900), (10, 500), (20, 400), (30, 1000), (40, 1000)]) == [(10, 500), (30, 1000)]
