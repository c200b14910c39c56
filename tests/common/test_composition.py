"""What flags add to a recipe is objects that it holds, and the released ways of writing one keep working."""

from types import FunctionType, MethodType

import kit
import pytest
from families import build
from grpo_recipes import GRPO, Method, QuestionSettings, QuestionTask, Recipe, recipes
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.method import PlainGRPO
from grpo_recipes.common.resolving.parts import Selection
from grpo_recipes.common.resolving.precedence import Choice, resolve
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from playing import SUM, add, in_turn, recipe_with, roll


def methods_of(recipe):
    method, names = recipe.method, []
    while not isinstance(method, PlainGRPO):
        names.append(type(method).__name__)
        method = method.inner
    return names


def test_flags_add_objects_and_neither_classes_nor_replaced_methods(tmp_path):
    (tmp_path / "rules.md").write_text("Answer five.")
    shown = kit.write_jsonl(tmp_path / "shown.jsonl", [{"question": "Add 1 and 1.", "answer": 2}])
    parts = {"parts": ["expo", "spine", "trimpi"], "policy": str(tmp_path / "rules.md")}
    recipe = recipe_with(tools=[add], warm_start={"data": [shown]}, **parts)
    roll(recipe, in_turn(r"So. \boxed{5}"))
    assert type(recipe) is GRPO and len(methods_of(recipe)) == 5 and recipe.harness.inner is recipe.episodes
    for component in recipe.components:
        replaced = [name for name, value in vars(component).items() if isinstance(value, FunctionType | MethodType)]
        assert not [name for name in replaced if hasattr(type(component), name)]


class Doubling(Method):
    def credit(self, group):
        super().credit(group)
        for sample in group.members:
            sample.advantages *= 2


class Listed(GRPO):
    methods = (Doubling,)


class Inherited(Doubling, QuestionTask, Recipe):
    name, headline, settings_type = "inherited", "accuracy", QuestionSettings


@pytest.mark.parametrize("kind", [Listed, Inherited])
def test_a_method_is_listed_or_inherited_and_its_baseline_is_plain_grpo(kind):
    advantages = []
    for variant in (None, "grpo"):
        choice = Choice("tiny", variant, flags={"group_size": 2, "checker": "math", "advantage": "centered"})
        recipe = resolve(Selection(kind, "mine.py:Mine"), choice)
        (group,), _, _ = roll(recipe, iter([r"\boxed{5}", r"\boxed{4}"]))
        recipe.method.credit(group)
        advantages.append(group.samples[0].advantages[0])
    assert advantages == [1.0, 0.5]


def test_a_draw_without_prompts_serves_grpo_and_is_refused_with_its_fix_where_a_hint_would_be_lost():
    def draw(self, problems, sampler, n=1):
        return sampler.sample([sampler.chat.prompt(self.conversation(problem)) for problem in problems], n)

    choice = Choice("tiny", flags={"group_size": 2, "checker": "math"})
    plain, explaining = (
        resolve(type("Old", (recipes.find(name),), {"draw": draw}), choice) for name in ("grpo", "expo")
    )
    plain.check_all("train")
    assert [sample.reward for sample in roll(plain, in_turn(r"\boxed{5}"), [SUM])[0][0].samples] == [1, 1]
    with pytest.raises(UserError, match=r"\*\*options"):
        explaining.check_all("train")


@pytest.mark.parametrize("name", recipes.names())
def test_every_sample_of_every_recipe_s_rollout_comes_through_draw(name):
    inside = []

    class Watched(recipes.find(name)):
        def draw(self, problems, sampler, n=1, **options):
            before = len(sampler.engine.requests)
            drawn = super().draw(problems, sampler, n, **options)
            inside.append(len(sampler.engine.requests) - before)
            return drawn

    recipe, sampler = resolve(Watched, Choice("tiny")), kit.scripted(lambda *_: "So it is.", Chat(build("llava")[0]))
    problems, step = load(recipe, recipe.settings.eval_data or recipe.settings.data, "train")[:2], Step()
    step.upcoming = lambda count: problems
    assert recipe.roll_out(problems, sampler, step)
    assert sum(inside) == len(sampler.engine.requests) > 0
