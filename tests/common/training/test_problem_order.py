"""Each file's share of a rollout, and drawing problems that keep tying less often."""

import json
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import kit
import pytest
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.samples import Group, Prompt, Sample
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.training import lag, order
from grpo_recipes.common.training.loop import Loop
from hypothesis import given
from hypothesis import strategies as st

PROBLEMS = [Question(id=str(n), question=f"q{n}", answer="1") for n in range(12)]


def group_of(problem):
    """Only every third problem tells its samples apart."""
    rewards = [0.0, float(int(problem.id) % 3 == 0)]
    return Group(problem.id, [Sample(Prompt((1,)), [1], [True], reward=reward) for reward in rewards])


def drawn(state, rollouts, tied_weight=0.1):
    draws, chosen = [], order.order_for(PROBLEMS, Settings(problems=4, tied_weight=tied_weight), state)
    for rollout in rollouts:
        draws.append(problems := chosen.draw(rollout))
        assert chosen.upcoming(rollout, 3)[: len(problems)] == problems
        chosen.note(list(map(group_of, problems)))
        chosen.advance(rollout)
    return [[problem.id for problem in problems] for problems in draws]


@given(st.lists(st.floats(0.01, 9), min_size=2, max_size=4), st.integers(1, 9))
def test_each_file_gets_its_share_and_each_row_its_turn(weights, per_rollout):
    names = list("abcd"[: len(weights)])
    problems = [Question(id=str(n), question="q", from_file=name) for name in names for n in range(5)]
    settings = Settings(data=[f"{name}.csv" for name in names], data_weights=weights, problems=per_rollout)
    draws = [order.order_for(problems, settings, {}).draw(rollout) for rollout in range(30)]
    assert set(map(len, draws)) == {per_rollout}
    for name, weight in zip(names, weights, strict=True):
        ids = Counter(problem.id for draw in draws for problem in draw if problem.from_file == name)
        assert abs(ids.total() - 30 * per_rollout * weight / sum(weights)) < 2
        assert max(ids.values(), default=0) - min(ids[str(n)] for n in range(5)) <= 1


def test_problems_that_keep_tying_are_drawn_less_often_and_never_not_at_all():
    draws = drawn({}, range(600))
    assert draws[:3] == drawn({}, range(3), tied_weight=1)
    counts = Counter(name for draw in draws[100:] for name in draw)
    mixed = counts["0"]
    assert all(0.05 * mixed < counts[str(n)] < 0.16 * mixed for n in range(12) if n % 3)


def test_a_problem_that_stops_tying_is_forgiven_and_a_taught_one_has_not_tied():
    chosen = order.order_for(PROBLEMS, Settings(tied_weight=0.1), state := {})
    tied, mixed, taught = group_of(PROBLEMS[1]), group_of(PROBLEMS[0]), group_of(PROBLEMS[2])
    mixed.problem, taught.samples[0].taught = tied.problem, True
    for rollout, (groups, streaks) in enumerate([([tied], [1]), ([tied, taught], [2]), ([mixed], [])]):
        chosen.note(groups)
        chosen.advance(rollout)
        assert list(state[order.TIES]["streaks"].values()) == streaks


def test_two_processes_draw_together_what_one_does_and_resume(monkeypatch):
    alone, local, barrier, shared = drawn({}, range(20)), threading.local(), threading.Barrier(2, timeout=20), {}

    def gather(value):
        shared[local.rank] = value
        barrier.wait()
        values = [shared[0], shared[1]]
        barrier.wait()
        return values

    def process(rank):
        local.rank, state = rank, {}
        return drawn(state, range(9)) + drawn(json.loads(json.dumps(state)), range(9, 20))

    monkeypatch.setattr(order, "world", SimpleNamespace(rank=lambda: local.rank, size=lambda: 2, gather=gather))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(process, (0, 1))) == [[draw[rank::2] for draw in alone] for rank in (0, 1)]


class Ahead(LocalEngine):
    """Stands in for a server that samples the next rollout."""

    def in_background(self, work):
        (done := Future()).set_result(work())
        return done


@pytest.mark.parametrize("more", [{}, {"rollout_lag": 1}, {"rollout_lag": 1, "dynamic_sampling": 1, "minibatches": 2}])
def test_a_loop_resumes_its_draws_from_its_saved_state(models, monkeypatch, more):
    monkeypatch.setattr(lag, "ServerEngine", Ahead)

    def run(state, steps):
        recipe = kit.make_recipe("grpo", problems=4, group_size=2, max_new_tokens=1, tied_weight=0.1, **more)
        recipe.reward = lambda problem, sample: float(int(problem.id) % 3 == 0 and sample.ids[0])
        recipe.restore(json.loads(json.dumps(state)))
        policies, seen = kit.load_policies(models(), recipe.settings), []
        loop = Loop(recipe, PROBLEMS, policies, Ahead(policies, 8), lambda _, g: seen.append([x.problem for x in g]))
        for number in steps:
            loop.step(number)
        return recipe.state, seen

    state, first = run({}, range(8))
    (resumed, second), (whole, both) = run(state, range(8, 14)), run({}, range(14))
    assert first + second == both and resumed[order.TIES] == whole[order.TIES]
    assert {int(key[1:]) % 3 for key in whole[order.TIES]["streaks"]} >= {1, 2}
