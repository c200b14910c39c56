"""Any method on any task: the core asks by type, and every draw goes through the task."""

from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from grpo_recipes import QuestionTask, Term, quantity, recipes, user
from grpo_recipes.common.loss import Scores, by_token
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.runs.report.display import interval
from grpo_recipes.common.runs.results import Evaluation
from grpo_recipes.common.samples import Prompt, Sample
from grpo_recipes.common.system.errors import RunError
from grpo_recipes.common.task import Step
from playing import SUM, in_turn, pieces, roll


class Twice(QuestionTask):
    def draw(self, problems, sampler, n=1, **options):
        def again(first):
            inserted = sampler.chat.next_turn(first, user("Sure?"))
            return first.then(inserted, sampler.sample([first.context(inserted)])[0][0])

        return [list(map(again, samples)) for samples in super().draw(problems, sampler, n, **options)]

    def score(self, problems, outputs):
        return super().score(problems, outputs) | {"turns": quantity([4, 5])}


@pytest.mark.parametrize("task_first", [False, True])
@pytest.mark.parametrize("method", ["grpo", "spine", "expo"])
def test_a_task_s_turns_and_metrics_hold_under_each_method_in_either_order(method, task_first):
    bases = (Twice, recipes.find(method)) if task_first else (recipes.find(method), Twice)
    recipe = resolve(type("Pair", bases, {}), Choice("tiny", flags={"group_size": 2, "checker": "math"}))
    reply = in_turn("Hm.", r"So it is. \boxed{6}")
    (group,), _, sampler = roll(recipe, reply)
    assert all("Sure?" in pieces(sample, sampler.chat)[1] for sample in group.samples)
    assert [sample.reward for sample in group.members] == [method == "spine"] * 2
    assert sum(sample.taught for sample in group.samples) == (method == "expo")
    outputs = recipe.harness.solve([SUM], kit.scripted(reply))
    assert all(
        "So it is." in text
        for output in (outputs[0], outputs[0].get("voters", outputs[0]))
        for text in output["outputs"]
    )
    assert interval("turns", Evaluation.of(recipe, "model", [SUM], outputs).summary()).startswith("4.5 [")


def test_spine_masks_a_loss_whatever_it_is_called():
    class Own(recipes.find("grpo")):
        def loss(self, step):
            return [Term("mine", lambda scores: -scores.logprobs * scores.advantages, by_token)]

    recipe = resolve(Selection(Own, donors=(recipes.find("spine"),)), Choice("tiny", flags={"parts": ["spine"]}))
    sample = Sample(Prompt((1,)), [2, 3], [True] * 2, values={"forking": np.array([False, True])})
    share = recipe.method.loss(Step())[0].share
    assert share(sample)[0].tolist() == [0, 1] and share(replace(sample, compared=False))[0].tolist() == [1, 1]


def test_a_misspelt_value_is_an_error_and_one_that_a_sample_lacks_is_zero():
    samples = [Sample(Prompt((1,)), [2], [True], values=values) for values in ({"bonus": np.ones(1)}, {})]
    scores = Scores(samples, torch.zeros(2), torch.zeros(2))
    assert scores["bonus"].tolist() == [1, 0]
    with pytest.raises(RunError, match="Did you mean 'bonus'"):
        scores["bonsu"]
