"""The controls that divide rows by their traces, the paper's presets, and where wrong answers leave the tree."""

from dataclasses import replace

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training.plan import active_stages
from grpo_recipes.recipes.trimpi import method, traces
from grpo_recipes.recipes.trimpi.builtin import trees
from grpo_recipes.recipes.trimpi.reward import reply, well_formed

SMALL = kit.small_config("trimpi")[0]


def prepared(tmp_path, variant, **settings):
    recipe = kit.make_recipe("trimpi", variant=variant, clevr={"drawn_train": 12}, **{"traces": {"rows": 4}} | settings)
    queries = load(recipe, ["builtin:clevr/train"], "train")
    writing, *stages = active_stages(recipe, queries)
    writing.run(tmp_path / writing.name)
    return recipe, queries, stages


def test_the_supervised_control_has_rl_s_budget_and_the_other_rows_answers(tmp_path):
    recipe, queries, (sft, answers) = prepared(tmp_path, "traces-then-answers", learning_rate=0.02, steps=7)
    with_trace, without = ([example[0] for example in stage.examples(tmp_path)] for stage in (sft, answers))
    assert len(with_trace) == 4 and len(without) == 8
    labels = {recipe.conversation(query)[0]: reply(query.answer) for query in queries}
    assert {*with_trace, *without} == set(labels)
    assert all(said.text == labels[asked] for asked, said in answers.examples(tmp_path))
    stage = answers.settings
    assert (stage.steps, stage.batch_size, stage.learning_rate) == (7, recipe.settings.problems, 0.02)
    assert "traces-then-answers" in recipe.baselines


def test_rows_that_the_teacher_missed_count_as_untraced(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "ask", lambda asked, _: [reply("Case 1", "so")] * len(asked))
    taught = {"teacher": {"model": "a/b"}, "traces": {"rows": None}}
    _, queries, (*_, rl) = prepared(tmp_path, "traced-rows", **taught)
    right = [query for query in queries if query.answer == "Case 1"]
    assert rl.problems(tmp_path) == right and 0 < len(right) < 12
    assert len(prepared(tmp_path, "traces-then-answers", **taught)[2][-1].examples(tmp_path)) == 12 - len(right)


def test_a_control_with_nothing_to_divide_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"Lower traces\.rows"):
        prepared(tmp_path, "traces-then-answers", traces={"rows": None})
    with pytest.raises(UserError, match="none are written"):
        kit.make_recipe("trimpi", variant="traced-rows", reasoning=False)


def test_both_controls_train_and_rl_sees_traced_rows_only(cli, models, monkeypatch):
    train = ("train", "trimpi", "--config", SMALL, "--model", models("llava"), "--set", "traces.rows=2")
    cli(*train, "--variant", "traces-then-answers", "--set", "pretrain.steps=0", "--out", "answers")
    assert [record["stage"] for record in kit.read_jsonl("answers/metrics.jsonl")] == ["sft"] * 2 + ["answers"] * 2
    seen, roll_out = set(), method.rewarded_groups
    monkeypatch.setattr(
        method, "rewarded_groups", lambda task, qs, *rest: seen.update(q.id for q in qs) or roll_out(task, qs, *rest)
    )
    cli(*train, "--variant", "traced-rows", "--out", "traced")
    assert seen == {line["id"] for line in kit.read_jsonl("traced/stages/traces/traces.jsonl")}


@pytest.mark.parametrize(("preset", "told"), [("paper", False), ("paper-gta", True)])
def test_the_paper_s_traces_come_from_a_teacher_that_sees_the_policy(tmp_path, monkeypatch, preset, told):
    asked = []
    monkeypatch.setattr(traces, "ask", lambda new, _: asked.extend(new) or [reply(queries[0].answer, "so")] * len(new))
    recipe = kit.make_recipe("trimpi", preset, clevr={"drawn_train": 1}, similarity_model="")
    queries = load(recipe, recipe.settings.data, "train")[:10]
    writing, pretrain, sft, _ = recipe.method.stages(queries)
    writing.run(tmp_path / writing.name)
    assert len(asked) == 10 and asked[0][0].text.startswith(recipe.prompts.policy(queries[0])[0])
    assert (len(sft.examples(tmp_path)) == 10) == told
    assert recipe.settings.train_vision
    assert (pretrain.settings.lora_rank, sft.settings.lora_rank, recipe.settings.lora_rank) == (0, 8, 0)


def test_a_wrong_answer_is_placed_at_the_test_where_it_left_the_path():
    tree = trees.Node("red", trees.Node("cube", 0, trees.Node("small", 1, 2)), 3)
    assert [trees.wrong_turn(tree, 1, given) for given in range(4)] == [(2, True), None, (3, False), (1, False)]

    recipe = kit.make_recipe("trimpi", clevr={"drawn_test": 1})
    query = replace(load(recipe, ["builtin:clevr/test"], "eval")[0], answer="Case 1")
    texts = [reply(answer) for answer in ("case 1", "Case 0", "Case 2", "Case 3", "Case 9")]
    metrics = recipe.harness.score([query], [{"outputs": texts}])
    found = {name.partition("/")[2]: m.value for name, m in metrics.items() if name.startswith("wrong_turn/")}
    assert found == {"depth_1": 0.4, "depth_2": 0.2, "took_yes": 0.2, "took_no": 0.4, "no_case": 0.2}


def test_a_known_answer_completes_a_reply_s_own_reasoning():
    recipe = kit.make_recipe("trimpi", clevr={"drawn_test": 1})
    known = recipe.known(load(recipe, ["builtin:clevr/test"], "eval")[0])
    for working in (known.working(reply("Case 9", "not \\boxed{Case 8}")), known.solution):
        target = working + known.template.replace("{answer}", known.answer)
        assert well_formed(target) and known.right(target) and known.derives(target)
    assert recipe.lacks("known answers") is None and not known.derives(reply(known.answer))
