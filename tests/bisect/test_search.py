import random

import pytest

from builder.bisect.search.bayesian import Search
from builder.bisect.search.graph import MAX_STEPS, Graph
from builder.bisect.search.noise import Exact, Flaky, Tally
from builder.bisect.search.rounds import locate
from builder.support.errors import BadInput
from tests.helpers.histories import git_bisect, make_history
from tests.helpers.simulations import World, ours, search_history


def exact(graph, outcome, workers=1, fixes=False):
    rounds = []

    def measure(steps):
        rounds.append(steps)
        return [outcome(step) for step in steps]

    search = Search(graph, Exact(), Tally.of([0]), Tally.of([1]), 0.05, fixes)
    return locate(search, workers, measure).steps, rounds, search


def test_on_histories_with_merges_and_unbuildable_stretches_it_names_what_git_names_in_no_more_trials(tmp_path):
    our_trials = gits_trials = 0
    for seed in range(30):
        history = make_history(tmp_path / str(seed), seed)
        (named, trials), (gits, count) = search_history(history), git_bisect(history)
        assert named == gits and history.culprit in named, seed
        our_trials, gits_trials = our_trials + trials, gits_trials + count
    assert our_trials <= gits_trials


@pytest.mark.long
def test_a_ten_percent_drop_under_five_percent_noise_is_found_95_times_in_100():
    worlds = [World(seed) for seed in range(1000)]
    assert sum(ours(world) == world.culprit for world in worlds) >= 950
    assert sum(world.trials for world in worlds) / 1000 < 50  # what five repeats of each commit would take


def test_with_no_drop_it_blames_a_commit_under_5_times_in_100():
    assert sum(ours(World(seed, drop=0)) is not None for seed in range(1000)) < 50


def test_a_quiet_metric_needs_hardly_any_repeats():
    for seed in range(20):
        world = World(seed, drop=0.27, noise=0.01)
        assert ours(world) == world.culprit and world.trials <= 16


def test_a_flaky_test_is_repeated_until_the_culprit_is_clear():
    worlds = [World(seed, failure_rates=(0.02, 0.7)) for seed in range(60)]
    assert sum(ours(world, Flaky()) == world.culprit for world in worlds) >= 57
    assert ours(World(0, failure_rates=(0, 0)), Flaky()) is None


@pytest.mark.parametrize("seed", range(30))
def test_every_answer_is_the_tightest_that_the_skips_allow(seed):
    rng = random.Random(seed)
    length, fixes, workers = rng.randint(1, 60), rng.random() < 0.5, rng.randint(1, 4)
    culprit, skipped = rng.randrange(length), {step for step in range(length - 1) if rng.random() < 0.3}
    outcome = lambda step: None if step in skipped else float((step >= culprit) != fixes)  # noqa: E731
    steps, rounds, _ = exact(Graph.chain(length), outcome, workers, fixes)
    first = max((step for step in range(culprit) if step not in skipped), default=-1) + 1
    assert steps == tuple(range(first, min(set(range(culprit, length)) - skipped) + 1))
    every = [step for steps in rounds for step in steps]
    assert len(every) == len(set(every))


def test_three_workers_halve_the_rounds():
    for culprit in range(0, 256, 17):
        steps, rounds, _ = exact(Graph.chain(256), lambda step, culprit=culprit: float(step >= culprit), workers=3)
        assert (steps, list(map(len, rounds))) == ((culprit,), [3] * 4)


def test_a_branch_is_entered_only_when_its_merge_is_to_blame():
    graph = Graph.of([[None], [0], [None], [2], [3], [4], [1, 5], [6], [7]])  # 2 to 5 are a branch
    steps, rounds, _ = exact(graph, lambda step: float(step in (2, 3, 4, 7, 8)))  # broken for a while on the branch
    assert steps == (7,) and {step for (step,) in rounds} <= graph.mainline
    assert exact(graph, lambda step: float(step >= 4))[0] == (4,)


def test_contradicting_trials_still_end_at_a_true_change_and_are_noticed():
    fails = lambda step: float(20 <= step < 40 or step >= 90)  # noqa: E731
    steps, _, search = exact(Graph.chain(100), fails, workers=3)
    assert steps == (20,) and search.has_contradictions()


def test_too_many_steps_are_refused():
    with pytest.raises(BadInput, match="20,000"):
        Graph.chain(MAX_STEPS + 1)
