"""Every method samples under its task's grammar, and trains on the distribution that it sampled from."""

import json
import random
from pathlib import Path

import contract
import kit
import numpy as np
import pytest
import yaml
from families import build_tokenizer
from grpo_recipes import GRPO, Question, QuestionSettings
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.samples import Group, Prompt, Sample
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.recipes.brrm.grammars import turn_grammars
from grpo_recipes.recipes.brrm.protocol import TURNS, Case, read_trace, templated_trace
from grpo_recipes.recipes.brrm.turns import sample_turns
from grpo_recipes.recipes.convrec import demonstrations
from grpo_recipes.recipes.convrec import task as ranking
from grpo_recipes.recipes.trimpi.reward import reply

LABELS = ["refund", "card lost", "top up"]
TICKETS = [{"question": f"Ticket {n} is about {LABELS[n % 3]}.", "answer": LABELS[n % 3]} for n in range(24)]
CALLS = [{"question": f"Order {n}", "answer": json.dumps({"paid": n % 2 == 0, "gift": n % 3 == 0})} for n in range(24)]
TITLES = ["Heat", "Heat 2", "Up (2009)", "Ran", "1. Mai", "Big"]
DIALOGUES = [
    {"dialogue": f"Night {n}", "targets": [TITLES[n % 5 + 1]], "seen": ["Heat"], "demonstration": ["1. ran", "Big"]}
    for n in range(24)
]
ON = {"constrain": True}
LABELLED = {"checker": "choice", "max_new_tokens": 24}
NO_SFT = {"pretrain__steps": 0, "sft__steps": 0, "max_new_tokens": 40}
WITH_POLICY = {"policy": "policy.md"}
SHOP = {"catalog": "catalog.jsonl", "sft__steps": 1, "max_new_tokens": 40}
JUDGE = ON | {"strict": True, "warm_start__steps": 0, "max_new_tokens": 12}
RUNS = {
    "grpo with every part": ("grpo --with spine --with expo --with trimpi", TICKETS, LABELLED | WITH_POLICY),
    "convrec": ("convrec --with spine", DIALOGUES, SHOP),
    "convrec, built in": ("convrec --with trimpi", None, ON | WITH_POLICY | {"sft__steps": 0, "max_new_tokens": 40}),
    "brrm": ("brrm --with spine --with trimpi", None, JUDGE | WITH_POLICY),
    "atgrpo, a game": ("atgrpo --with spine", None, ON | {"max_new_tokens": 12, "group_size": 4}),
    "atgrpo, JSON": ("atgrpo", CALLS, {"env": "question", "checker": "json", "max_new_tokens": 40, "group_size": 4}),
    "trimpi, scenes": ("trimpi --with expo", None, ON | NO_SFT | {"reasoning": False}),
    "trimpi, JSON": ("trimpi", CALLS, NO_SFT | WITH_POLICY | {"reasoning": False}),
}


def train(cli, models, words, rows, settings):
    method, *parts = words.split()
    config, model = kit.small_config(method)
    Path("policy.md").write_text("Be right.")
    kit.write_jsonl("catalog.jsonl", [{"title": title} for title in TITLES])
    data = ("--data", kit.write_jsonl("rows.jsonl", rows)) if rows else ()
    flags = kit.sets(**{"steps": 1, "max_prompt_tokens": 512, "eval__limit": 2} | settings)
    flags += ["--config", config, "--model", models(model), "--out", "run"]
    return cli("train", method, *parts, *data, *flags)


def scored(name):
    return [text for line in kit.read_jsonl(f"run/evals/{name}.jsonl") for text in line["outputs"]]


@pytest.mark.parametrize("name", RUNS)
def test_every_method_trains_on_what_it_sampled(cli, models, name):
    train(cli, models, *RUNS[name])
    assert yaml.safe_load(Path("run/config.yaml").read_text())["constrain"] is True
    steps = [line for line in contract.history("run") if "sampler_gap" in line]
    assert steps and all(line["sampler_gap"] < 1e-4 and line["loss/format"] > 0.1 for line in steps)
    before, free = (json.loads(Path(f"run/evals/{n}.json").read_text())["metrics"] for n in ("before", "unconfined"))
    if name.startswith("brrm"):  # A random model never closes a note.
        assert all(line["first_turns"][0].startswith("(a") for line in kit.read_jsonl("run/evals/before.jsonl"))
    elif name.startswith("atgrpo"):
        rates = [metric for metric in before if metric.endswith("_invalid_rate")]
        assert len(rates) == 2 and all(before[rate]["value"] == 0 < free[rate]["value"] for rate in rates)
    elif not name.startswith("grpo"):
        rate = "in_catalog_rate" if name.startswith("convrec") else "parse_rate"
        assert before[rate]["value"] == 1 > free[rate]["value"]
    if name == "convrec":
        assert all(len(set(text.split("\n")) & set(TITLES[1:])) == 3 for text in scored("before") + scored("after"))
    if "JSON" in name:  # Rows without answers get the schema from the run.
        data = kit.write_jsonl("new.jsonl", [{"question": "Order 99"}])
        cli("predict", RUNS[name][0], "--run", "run", "--data", data, "--out", "found.jsonl")
        (found,) = kit.read_jsonl("found.jsonl")
        assert set(json.loads(found.get("result") or found["answer"])) == {"paid", "gift"}


def test_self_training_learns_from_confined_replies(cli, models):
    settings = {"labels": json.dumps(LABELS), "self_training": "lmsi", "sft__steps": 1}
    train(cli, models, "spine", TICKETS[:4], LABELLED | settings)
    assert set() < {line["text"] for line in kit.read_jsonl("run/stages/self-labels/responses.jsonl")} <= set(LABELS)


def loaded(method, rows=None, **settings):
    data = {"data": kit.write_jsonl("rows.jsonl", rows)} if rows else {}
    recipe = kit.make_recipe(method, **data, **settings)
    return recipe, load(recipe, recipe.settings.data, "train")


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    catalog = kit.write_jsonl("catalog.jsonl", [{"title": title} for title in TITLES])
    return lambda **settings: loaded("convrec", DIALOGUES, catalog=catalog, list_length=3, **settings)


@pytest.mark.parametrize(
    ("method", "settings"),
    [("convrec", {}), ("brrm", {"procedure": "direct"}), ("atgrpo", {"team": False}), ("trimpi", {})],
)
def test_a_pattern_reaches_training_and_evaluation(method, settings):
    recipe, problems = loaded(method, reply_pattern="[UD]", **settings)
    sampler = kit.scripted(lambda *_: "U", Chat(kit.build("llava")[0]) if method == "trimpi" else None)
    recipe.roll_out(problems[:1], sampler, Step())
    recipe.harness.solve(problems[:1], sampler)
    grammars = {request.grammar for request in sampler.engine.requests}
    assert [(g.accepts("D"), g.accepts("L"), g.thinks) for g in grammars] == [(True, False, method == "trimpi")]


def test_a_pattern_that_cannot_apply_is_refused_by_name():
    with pytest.raises(UserError, match="reply_pattern describes one reply"):
        kit.make_recipe("brrm", reply_pattern="1|2")

    class Unconfined(GRPO):
        def draw(self, problems, sampler, n=1, **options):
            return sampler.sample([sampler.chat.prompt(self.conversation(problem)) for problem in problems], n)

    recipe = Unconfined(QuestionSettings(constrain=True, reply_pattern="1|2"))
    with pytest.raises(UserError, match="does not hold these replies to reply_pattern"):
        recipe.roll_out([Question(id="1", question="?", answer="1")], kit.scripted(lambda *_: "3"), Step())


def test_a_confined_list_s_ranks_skip_thinking_and_hold_the_end_token(shop):
    recipe, problems = shop()
    sampler = kit.scripted(lambda *_: "<think>Ran\nor Big?</think>\n\nHeat 2\nRan\nBig")
    sample = recipe.roll_out(problems[:1], sampler, Step())[0].samples[0]
    assert sample.rewards.tolist() == [1, 0, 0, 0, 0] and sample.segments[-2:].tolist() == [2, 2]


def test_given_lists_are_taught_as_the_grammar_writes_them(shop):
    recipe, problems = shop()
    problems[0].demonstration = ["1. ran", "Heat", "Nope", "- Up", "Ran", "1. Mai"]
    demonstrations.prepare(Path(), problems[:1], recipe.catalog, recipe.settings, None)
    assert kit.read_jsonl(demonstrations.FILE)[0]["demonstration"] == ["Ran", "Up (2009)", "1. Mai"]


def test_a_catalog_past_the_limit_turns_the_default_off_and_refuses_a_request(shop, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_CONFINED_ITEMS", 5)
    assert shop()[0].settings.constrain is False
    with pytest.raises(UserError, match="it has 6 items, and the limit is 5"):
        shop(constrain=True)


def test_seen_items_are_allowed_where_too_few_others_are_left(shop):
    recipe, (problem, *_) = shop()
    assert recipe.confining(problem).used_lines == ("Heat",)
    problem.seen = [entry.item for entry in recipe.catalog.entries[:4]]
    assert recipe.confining(problem).used_lines == ()


@pytest.mark.parametrize("procedure", TURNS)
@pytest.mark.parametrize("settings", [{}, {"graded": True}, {"strict": False}])
def test_a_judge_s_grammar_holds_its_demonstrations_and_only_well_formed_traces(procedure, settings):
    settings = kit.make_recipe("brrm", "gpu", constrain=True, procedure=procedure, **settings).settings
    grammars, draw = turn_grammars(settings), random.Random(0)
    replies = [message.text for message in templated_trace(Case("q", "a", "b"), draw, settings)[1::2]]
    named = replies[0].partition("<criteria>")[2].partition("</criteria>")[0] or "Check"
    edits = [("", ""), (named, "logic, logic"), (named, "taste"), (named, "logic, safety, clarity, calculation")]
    edits += [("Weaker", " "), ("Weaker", "<verdict>"), ("Weaker", "</think>"), ("boxed{", "boxed{1"), ("t>", "t")]
    for old, new in edits:
        texts = [text.replace(old, new) for text in replies]
        allowed = all(not grammar or grammar.accepts(text) for grammar, text in zip(grammars, texts, strict=True))
        assert read_trace(texts, False, settings).verdict if allowed else old


def test_a_judge_can_end_each_confined_turn():
    settings, chat = kit.make_recipe("brrm", "gpu", constrain=True).settings, Chat(build_tokenizer())
    turns = templated_trace(Case("q", "a", "b"), random.Random(0), settings)[1::2]
    for grammar, turn in zip(turn_grammars(settings), turns, strict=True):
        matcher = chat.grammars.matcher(grammar)
        for token in chat.encode(turn.text):
            matcher.consume(token)
        assert matcher.allowed.mask(chat.end_id + 1)[chat.end_id]


def test_a_turn_that_the_budget_cuts_keeps_its_confined_span():
    settings, grammar = kit.make_recipe("brrm").settings, Grammar.one_of(["a"])
    sampler = kit.scripted(lambda *_: "a b c d e f g h i j k l m n o p q r s t u v w", Chat(build_tokenizer()), 100)
    turns = sample_turns([Prompt((5,)), Prompt((5, 6, 7))], sampler, settings, 10, False, grammar)
    assert [turn.confined for turn in turns] == [[(0, 9, grammar)], [(0, 7, grammar)]]


def test_trimpi_s_grammars_write_every_gold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.md").write_text("Be right.")
    labelled = loaded("trimpi", TICKETS, policy="policy.md", checker="choice")
    for recipe, problems in (
        labelled,
        *(loaded("trimpi", constrain=True, data=f"builtin:{kind}/test") for kind in ("gta", "clevr")),
    ):
        assert all(recipe.confining(query).accepts(" " + reply(query.answer)) for query in problems[:20])
        assert recipe.confining(problems[0]).thinks and not recipe.confining(problems[0]).accepts(reply("Case 99"))


def test_sudoku_s_grammar_holds_both_kinds_of_move():
    recipe, problems = loaded("atgrpo", env="sudoku", constrain=True, game={"size": 4}, instances={"train": 2})
    texts = ["#### [[0, 3, 4]]", json.dumps([[1, 2, 3, 4]] * 4), "[[0, 4, 4]]", "U"]
    assert list(map(recipe.confining(problems[0]).accepts, texts)) == [True, True, False, False]


@pytest.mark.parametrize("selection", ["top_fraction", "otsu", "random", "off"])
def test_a_forced_token_is_never_a_forking_token(selection):
    recipe, grammar = kit.make_recipe("spine", selection=selection, top_fraction=0.5), Grammar.one_of(["a"])
    entropies = [np.array([0, 0.3, 0, 0, 0.1, 0, 0, 0]), np.zeros(8)]
    samples = [
        Sample(Prompt((1,)), [5] * 8, [True] * 8, reward=1.0, confined=[(0, 8, grammar)], values={"entropy": entropy})
        for entropy in entropies
    ]
    recipe.method.credit(Group("1", samples))
    chosen, none = (set(np.flatnonzero(sample.values["forking"])) for sample in samples)
    assert not none and set() < chosen <= {1, 4}
    assert selection != "top_fraction" or chosen == {1}
