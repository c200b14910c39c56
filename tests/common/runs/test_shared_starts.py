"""A comparison generates its starting model's replies once, and only where the runs ask the same of the same model."""

import grpo_recipes
import pytest
from grpo_recipes.common.sampling.decoding.engine import LocalEngine

TRAIN = [{"question": f"Add {n} and two.", "answer": n + 2} for n in range(4)]
TEST = [{"question": f"What is {n} squared, please?", "answer": n * n} for n in range(3)]


@pytest.fixture
def given(tmp_path, models):
    sizes = {"steps": 1, "problems": 1, "group_size": 2, "max_new_tokens": 4, "lora_rank": 2}
    return sizes | {"model": str(models()), "data": TRAIN, "eval_data": TEST, "out": tmp_path / "out"}


@pytest.fixture
def scored(monkeypatch):
    batches, generate = [], LocalEngine.generate

    def counted(self, requests, *rest):
        batches.extend([requests] * ("squared" in self.policies.first.chat.decode(requests[0].prompt.ids)))
        return generate(self, requests, *rest)

    monkeypatch.setattr(LocalEngine, "generate", counted)
    return batches


@pytest.mark.parametrize(
    ("other", "starts"),
    [
        ({"learning_rate": 0.01}, 1),
        ({"prompt": "Now: {question}"}, 2),
        ({"eval": {"max_new_tokens": 2}}, 2),
        ({"dtype": "bfloat16"}, 2),
    ],
)
def test_only_the_same_requests_to_the_same_model_are_shared(given, scored, other, starts):
    grpo_recipes.compare("grpo", variants={"grpo": {}, "other": other}, seeds=1, **given)
    assert len(scored) == starts + 2


@pytest.mark.parametrize(("temperature", "starts"), [(0, 1), (1, 2)])
def test_a_run_has_the_replies_that_it_would_have_alone(given, scored, temperature, starts):
    given |= {"eval": {"temperature": temperature}}
    summary = grpo_recipes.compare("grpo", variants={"grpo": {}, "other": {"learning_rate": 0.01}}, seeds=2, **given)
    assert len(scored) == starts + 4
    compared = given["out"] / summary["variants"]["grpo"]["runs"][1]
    alone = grpo_recipes.train("grpo", seed=1, **given | {"out": given["out"].with_name("alone")}).path
    assert len(scored) == starts + 6
    assert (compared / "evals/before.jsonl").read_text() == (alone / "evals/before.jsonl").read_text()
