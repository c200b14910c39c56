"""The benchmarks of commands, serving, turns and features run, and give both sides of each ratio."""

from functools import reduce
from pathlib import Path

import pytest
from grpo_recipes.common.resolving.yamltext import merge


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # The benchmarks are not installed.


def test_start_up_counts_medians_and_gives_the_first_start_apart(monkeypatch, tmp_path):
    from benchmarks import startup

    times = iter([20, 5, 9, 4, 5, 7, 6, *[1] * 6])
    monkeypatch.setenv("GRPO_RECIPES_CACHE", "")
    monkeypatch.setattr(startup, "execute", lambda *words: 0)
    monkeypatch.setattr(startup, "seconds", lambda *words: next(times))
    found = reduce(merge, startup.time_commands(str(tmp_path), "model"))
    assert len(found.pop("other_seconds")) == 6
    assert found == {"load_seconds": 5, "eval_seconds": 6, "first_eval_seconds": 20, "eval_over_load": 1.2}


@pytest.mark.parametrize("case", ["eval --env", "eval --agent", "train --env"])
def test_episodes_play_all_their_turns(models, tmp_path, case):
    from benchmarks import turns

    turns._moments.clear()
    assert len(list(turns._seconds(tmp_path, models(), case, 3, repeats=2))) == 2
    evaluations = 2 * 2 * case.startswith("train")  # Before and after, of one turn each.
    assert len(turns._moments) - evaluations >= turns.EPISODES * (3 + 1)


@pytest.mark.slow
def test_serving_and_features_run(models, tmp_path):
    from benchmarks import features, serving

    served = reduce(merge, serving.time_serving(str(tmp_path), models(), requests=4, repeats=1))
    assert served["serve_over_eval"] > 0 and served["one_over_bare"] > 0
    sizes = {name: max(2, size // 50) for name, size in features.SIZES.items()}
    assert reduce(merge, features.time_features(str(tmp_path / "features"), models(), sizes)).keys() == sizes.keys()
