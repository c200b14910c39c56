"""Work that must not grow with the square of the input. It is counted, never timed."""

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.episodes import episode
from grpo_recipes.common.grpo import reply_grammars
from grpo_recipes.common.samples import Prompt
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.decoding.part_store import PartStore
from grpo_recipes.common.sampling.generation import Request, Sampling
from playing import add, call, recipe_with, roll


def counted(monkeypatch, owner, name, size=lambda *_: 1):
    sizes, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: sizes.append(size(*given)) or function(*given))
    return sizes


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text"])
def test_a_turn_copies_only_its_new_keys_and_draws_as_without_a_cache(models, monkeypatch, name):
    """Episodes share a long opening, and end or begin at different turns. Gemma's soft cap runs on torch."""
    policies, sampling = kit.load_policies(models(name)), Sampling(3, min_new_tokens=3)
    filled = counted(monkeypatch, PartStore, "_fill", lambda store, source, grid, room: grid.size)
    written = counted(monkeypatch, PartStore, "_write", lambda store, source, slots, *_: len(slots))
    histories = {number: (*range(10, 210), 20 + number) for number in range(6)}
    engine, turns = LocalEngine(policies, 8), []
    with engine.session():
        for turn in range(24):
            if turn in (7, 15, 19):
                del histories[min(histories)]
            if turn == 9:
                histories[9] = (*range(10, 210), 99)
            requests = [Request(Prompt(ids), turn) for ids in histories.values()]
            turns.append((requests, drawn := engine.generate(requests, sampling, "default")))
            for number, completion in zip(list(histories), drawn, strict=True):
                histories[number] += (*completion.ids, *range(30, 32 + number))
    distinct = 200 + 6 * (max(map(len, histories.values())) - 200)
    assert sum(filled) + sum(written) < 4 * distinct  # Copying all at every turn makes over 10 times.
    for requests, drawn in (turns[turn] for turn in (3, 8, 10, 16, 23)):
        for completion, fresh in zip(
            drawn, LocalEngine(policies, 8).generate(requests, sampling, "default"), strict=True
        ):
            assert completion.ids == fresh.ids
            assert completion.logprobs == pytest.approx(fresh.logprobs, abs=5e-4)


def test_a_turn_does_not_parse_the_earlier_calls_again(monkeypatch):
    parsed = counted(monkeypatch, episode, "_said")
    (group,), _, _ = roll(recipe_with(tools=[add], turns=20, max_prompt_tokens=9999), lambda *_: call(a=2, b=3))
    assert [(len(sample.source.calls), sample.earlier) for sample in group.samples] == [(20, [])] * 2
    assert len(parsed) <= 2 * 20 * 2


def test_labels_are_not_spelled_again_for_every_row(monkeypatch, tmp_path):
    rows = [{"question": f"Message {n}", "answer": f"kind {'abcdefghij'[n % 10] * 3}"} for n in range(200)]
    recipe = kit.make_recipe("grpo", "demo", data=kit.write_jsonl(tmp_path / "rows.jsonl", rows))
    spelled = counted(monkeypatch, reply_grammars, "label_key")
    load(recipe, recipe.settings.data, "train")
    assert recipe.settings.constrain and 0 < len(spelled) < 3 * len(rows)
