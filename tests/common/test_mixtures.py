"""Several tasks in one run: each file keeps what it would get alone, and is drawn and scored apart."""

import json
from collections import Counter
from pathlib import Path

import contract
import grpo_recipes
import kit
import numpy as np
import pytest
import yaml
from grpo_recipes.common.grpo.mixed_methods import terms_of
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.task import Step
from grpo_recipes.common.training.loop import describe
from grpo_recipes.common.training.validation import load_rows

TOPICS = ("billing", "shipping", "refund")
ODD = "def odd(completion_ids, **_):\n    return [float(ids[0] % 2) for ids in completion_ids]\n"


def labelled(name, labels=TOPICS, rows=30, start=0, columns=("text", "label")):
    texts = ((f"Ticket {n} is about my {labels[n % len(labels)]}", labels[n % len(labels)]) for n in range(start, 999))
    return kit.write_jsonl(name, [dict(zip(columns, next(texts), strict=True)) for _ in range(rows)])


def sums(name, rows=40, start=0, columns=("question", "answer")):
    pairs = [(f"What is {n} + {n + 3}?", 2 * n + 3) for n in range(start, start + rows)]
    return kit.write_jsonl(name, [dict(zip(columns, pair, strict=True)) for pair in pairs])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.py").write_text(ODD)
    return [labelled("tickets.jsonl"), sums("sums.jsonl")]


def loaded(data, method="grpo", **settings):
    recipe = kit.make_recipe(method, "demo", data=data, **settings)
    return recipe, load_rows(recipe)


def prompts(recipe, problems):
    return [(recipe.task.conversation(row)[-1].text, recipe.task.confining(row)) for row in problems]


@pytest.mark.parametrize("method", ["grpo", "expo", "spine"])
@pytest.mark.parametrize("order", [1, -1])
def test_each_file_is_asked_confined_and_split_as_it_would_be_alone(files, method, order):
    labels = {"labels": list(TOPICS)} if method == "spine" else {}
    recipe, rows = loaded(files[::order], method, **labels)
    alone = [loaded([file], method, **(labels if "tickets" in file else {})) for file in files[::order]]
    for split in ("train", "held_out"):
        expected = [prompt for one, its in alone for prompt in prompts(one, getattr(its, split))]
        assert prompts(recipe, getattr(rows, split)) == expected
    contexts = {message.text for row in rows.train for c in recipe.all_contexts(row, "train") for message in c}
    assert contexts == {
        m.text for one, its in alone for r in its.train for c in one.all_contexts(r, "train") for m in c
    }


def test_each_task_is_sampled_under_its_own_limit_and_judged_by_its_own_checker(files):
    recipe, rows = loaded(files)
    ticket, total = rows.train[0], rows.train[-1]
    replies = {True: ticket.answer, False: "Let me see. " * 5 + f"\\boxed{{{total.answer}}}"}
    groups = recipe.roll_out([ticket, total], kit.scripted(lambda prompt, _: replies["Ticket" in prompt]), Step())
    assert [[sample.reward for sample in group.samples] for group in groups] == [[1] * 64, [1] * 6]
    endless = kit.scripted(lambda *_: "and so on " * 200)
    assert [group.samples[0].length for group in recipe.roll_out([ticket, total], endless, Step())] == [16, 128]
    short, long = (output["outputs"][0] for output in recipe.harness.solve([ticket, total], endless))
    assert len(long) > 4 * len(short)


@pytest.mark.parametrize(
    "write",
    [
        lambda: [labelled("a.jsonl"), labelled("b.jsonl", TOPICS[:2], start=100)],
        lambda: [labelled("a.jsonl", TOPICS[:2]), labelled("b.jsonl", TOPICS[1:], start=100)],
        lambda: [labelled(f"{label}.jsonl", [label]) for label in TOPICS],
        lambda: [labelled("part-0.jsonl", TOPICS[:2]), labelled("part-1.jsonl", ["refund", "fraud"])],
        lambda: [labelled("a.jsonl"), labelled("late.jsonl", ["fraud", "billing", "other"], rows=3, start=200)],
        lambda: [sums("a.jsonl"), sums("b.jsonl", start=100, columns=("problem", "target"))],
    ],
)
def test_parts_of_one_task_act_as_one_file(write):
    parts = write()
    whole = kit.write_jsonl("whole.jsonl", [row for part in parts for row in kit.read_jsonl(part)])
    (recipe, rows), (one, its) = loaded(parts), loaded([whole])
    assert prompts(recipe, rows.train) == prompts(one, its.train)
    assert recipe.settings.model_dump(exclude={"data"}) == one.settings.model_dump(exclude={"data"})


def test_other_labels_and_other_fields_are_other_tasks(files):
    objects = [
        kit.write_jsonl(f"{key}.jsonl", [{"text": f"{key} {n}", "answer": {key: n}} for n in range(30)])
        for key in ("age", "price")
    ]
    recipe, _ = loaded([files[0], labelled("moods.jsonl", ["glad", "sad"]), *objects])
    tasks = recipe.settings.tasks
    assert [tasks[name]["labels"] for name in ("tickets", "moods")] == [sorted(TOPICS), ["glad", "sad"]]
    assert [len(tasks[name]["json_fields"]) for name in ("age", "price")] == [1, 1]
    joined, _ = loaded([files[0], "moods.jsonl"], tasks={"tickets": {"files": ["tickets", "moods"]}})
    assert len(joined.settings.tasks["tickets"]["labels"]) == 5


def test_the_defaults_give_each_task_its_own_problems_and_its_rate_times_its_steps(files):
    alone, settings = [loaded([file])[0].settings for file in files], loaded(files)[0].settings
    assert settings.problems == sum(one.problems for one in alone)
    labels, totals = alone  # A linear schedule's mean rate is half its peak.
    assert settings.trl == labels.trl and settings.trl.lr_scheduler_type == "linear"
    assert settings.learning_rate == min(labels.learning_rate, 2 * totals.learning_rate)
    needed = max(labels.steps * labels.learning_rate, 2 * totals.steps * totals.learning_rate)
    assert settings.steps * settings.learning_rate == pytest.approx(needed, abs=settings.learning_rate)
    assert settings.steps <= labels.steps + totals.steps
    asked = loaded(files, steps=3, problems=5, learning_rate=0.1)[0].settings
    assert (asked.steps, asked.problems, asked.learning_rate) == (3, 5, 0.1)


def test_test_files_go_to_their_tasks_by_their_rows_and_a_task_without_one_holds_rows_out(files):
    tests = [sums("x.jsonl", 5, 500), labelled("y.jsonl", rows=4, start=500)]
    _, rows = loaded(files, eval_data=tests)
    assert Counter((row.from_task, row.from_file) for row in rows.held_out) == {("sums", "x"): 5, ("tickets", "y"): 4}
    _, rows = loaded(files, eval_data=tests[:1], validation_data=["builtin:holdout"])
    assert Counter(row.from_task for row in rows.held_out) == {"sums": 5, "tickets": 3}
    assert {row.from_task for row in rows.validation} == {"sums", "tickets"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": {"sum": {"checker": "text"}}}, "tasks.sum: no --data has that name.*sums"),
        ({"tasks": {"sums": {"learning_rate": 1}}}, "set it for the whole run"),
        ({"tasks": {"sums": "text"}}, "write it as"),
        ({"tasks": {"sums": {"files": ["tickets"]}, "tickets": {}}}, "in both"),
        ({"data_weights": [1]}, "one value for each"),
        ({"task": "sums"}, "for eval, predict or serve"),
    ],
)
def test_mistakes_are_named(files, settings, message):
    with pytest.raises(UserError, match=message):
        loaded(files, **settings)


def test_demonstrations_are_worded_by_the_task_that_they_belong_to(files):
    shown = [sums("worked.jsonl", 3, 500), labelled("sorted.jsonl", rows=2, start=500)]
    recipe, rows = loaded(files, warm_start={"data": shown})
    stage, _ = recipe.method.stages(rows.train)
    asked = [example[0].text for example in stage.examples(Path())]
    assert Counter(("Ticket" in text, "Labels:" in text, "boxed" in text) for text in asked) == {
        (True, True, False): 2,
        (False, False, True): 3,
    }


def command(models, method, data, **settings):
    small = {"max_new_tokens": 12, "group_size": 4, "trl__save_steps": 2, "learning_rate": 0.01, "problems": 4}
    sources = [word for file in data for word in ("--data", file)]
    return ("train", method, "--model", models(), *sources, "--steps", 5, *kit.sets(**small | settings))


def killed_and_resumed(cli, train):
    cli(*train, "--out", "whole")
    with contract.killed_at("rl", 4):
        cli(*train, "--out", "run")
    assert "after step 2" in cli(*train[:2], "--out", "run", "--resume").err
    contract.assert_same_run("whole", "run")
    assert any(line["grad_norm"] for line in contract.history("run"))
    assert "Changed" not in cli(*train, "--out", "run", "--resume").err
    return contract.history("run")


def test_a_task_with_its_own_reward_and_columns_trains_resumes_and_is_used(cli, models, files):
    sums("sums.jsonl", columns=("asked", "total"))
    tasks = {
        "sums": {"reward": "r.py:odd", "columns": {"question": "asked", "answer": "total"}, "truncation_penalty": 0}
    }
    Path("mix.yaml").write_text(yaml.safe_dump({"tasks": tasks}))
    history = killed_and_resumed(cli, (*command(models, "grpo", files, data_weights="[3,1]"), "--config", "mix.yaml"))
    assert {(line["groups/tickets"], line["groups/sums"]) for line in history} == {(3, 1)}
    assert all(line["reward/sums"] == line["reward/odd"] and "reward/tickets" in line for line in history)
    after = json.loads(Path("run/evals/after.json").read_text())
    scores = {name: metric["value"] for name, metric in after["metrics"].items()}
    assert scores["mean_reward"] == pytest.approx((3 * scores["accuracy/tickets"] + 4 * scores["mean_reward/sums"]) / 7)
    assert set(after["confusion"]) <= set(TOPICS) and after["confusion"]
    assert all(name in Path("run/report.html").read_text() for name in ("accuracy/tickets", "reward/sums"))

    fresh = kit.write_jsonl("new.jsonl", [{"text": "Where is my parcel"}])
    for file in files:
        Path(file).unlink()
    assert json.loads(cli("eval", "grpo", "--run", "run", "--json").out)["metrics"] == after["metrics"]
    assert json.loads(cli("eval", "grpo", "--run", "run", "--json", "--set", "task=tickets").out)["n"] == 3
    run = grpo_recipes.load("run", checkpoint="last", task="tickets")
    assert run.predict(fresh)[0]["answer"] in TOPICS
    assert "--set task=tickets" in cli("serve", "run", code=2).err


@pytest.mark.parametrize(
    ("method", "settings"),
    [("expo", {"refresh_every": 3}), ("spine", {"labels": "[billing,shipping,refund]", "eval_votes": 2})],
)
def test_other_methods_resume_a_mixture_that_remembers_ties_and_predict_by_task(cli, models, method, settings):
    data = [labelled("tickets.jsonl", rows=6), sums("sums.jsonl", 4)]
    history = killed_and_resumed(cli, command(models, method, data, tied_weight=0.1, **settings))
    assert {"tied_groups/tickets", "parse_rate/sums"} <= history[0].keys()
    assert {"pass@1/tickets", "pass@1/sums"} <= json.loads(Path("run/evals/after.json").read_text())["metrics"].keys()
    rows = [
        kit.write_jsonl(f"{n}.jsonl", [{"question": q}]) for n, q in enumerate(["What is 2 + 2?", "I want it back"])
    ]
    assert [row["from_task"] for row in grpo_recipes.load("run", checkpoint="last").predict(rows)] == [
        "sums",
        "tickets",
    ]


def test_files_of_one_task_are_weighed_and_scored_apart(cli, models):
    cli(
        *command(models, "grpo", [sums("easy.jsonl"), sums("hard.jsonl", start=100)], data_weights="[1,0]"),
        "--out",
        "r",
    )
    assert all(line["groups/easy"] == 4 and "groups/hard" not in line for line in contract.history("r"))
    assert {"accuracy/easy", "accuracy/hard"} <= json.loads(Path("r/evals/after.json").read_text())["metrics"].keys()


def test_a_stored_run_of_several_files_stays_one_task(files, cli):
    stored = kit.make_recipe("grpo", "demo", data=files[1:]).settings.model_dump(mode="json", exclude={"tasks", "task"})
    Path("old.yaml").write_text(yaml.safe_dump(stored | {"format_version": 2, "method": "grpo", "data": files}))
    choice = kit.Choice(config=Path("old.yaml"))
    recipe = kit.resolve(kit.CATALOG.select("grpo", choice), choice)
    assert all("boxed" in text for text, _ in prompts(recipe, load_rows(recipe).train))


def test_a_rollout_of_the_users_own_sees_its_tasks_settings(files):
    Path("mine.py").write_text(
        "from grpo_recipes import GRPO\n\n\nclass Mine(GRPO):\n    def rollout(self, problems, sampler, step):\n"
        "        step.tally.add('labels', len(self.settings.labels))\n"
        "        return super().rollout(problems, sampler, step)\n"
    )
    recipe, rows = loaded(files, "mine.py:Mine")
    recipe.roll_out([rows.train[0], rows.train[-1]], kit.scripted(lambda *_: "1"), step := Step())
    assert [step.tally.result()[f"labels/{name}"] for name in ("tickets", "sums")] == [3, 0]


def test_the_card_has_each_tasks_wording(cli, models, files):
    cli(*command(models, "grpo", files), "--steps", 0, "--out", "run")
    cli("export", "run", "--out", "out")
    _, tickets, totals = Path("out/README.md").read_text().split("# The task ")
    assert "Labels: billing, refund, shipping" in tickets and "boxed" not in tickets
    assert "boxed" in totals and "Labels" not in totals


def test_saved_outputs_of_several_tasks_are_demonstrations_for_each(files):
    rows = {"sums": {"question": "What is 700 + 1?"}, "tickets": {"question": "Ticket 700"}}
    kit.write_jsonl("saved.jsonl", [{"outputs": ["1"], "row": row, "from_task": name} for name, row in rows.items()])
    recipe, loaded_rows = loaded(files, warm_start={"data": ["saved.jsonl"]})
    ticket, total = (example[0].text for example in recipe.method.stages(loaded_rows.train)[0].examples(Path()))
    assert "Labels: billing" in ticket and "Ticket 700" in ticket and "boxed" in total and "700 + 1" in total


def test_one_answer_for_everything_shows_within_each_task(files):
    recipe, rows = loaded(files)
    sampler = kit.scripted(lambda prompt, _: "billing" if "Ticket" in prompt else "\\boxed{1}")
    describe(recipe.roll_out([*rows.train[:3], *rows.train[-3:]], sampler, step := Step()), step.tally)
    assert step.tally.result()["same_answer"] == 1


def test_a_tasks_temperature_and_added_terms_reach_only_its_samples(files):
    recipe, rows = loaded(files, tasks={"tickets": {"temperature": 1.7, "label_smoothing": 0.37}})
    groups = recipe.roll_out([rows.train[0], rows.train[-1]], kit.scripted(lambda *_: "billing"), Step())
    for group in groups:
        recipe.method.credit(group)
    ticket, total = (group.samples[0] for group in groups)
    assert (ticket.temperature, total.temperature) == (1.7, 1.0)
    (bonus,) = [term for term in terms_of(recipe, Step()) if abs(term.weight) == 0.37]
    assert bonus.share(ticket)[0].all() and not bonus.share(total)[0].any()


def test_each_task_keeps_its_advantage_estimator_in_a_stored_run_too(files):
    recipe, _ = loaded(files)
    stored = recipe.settings.model_dump(mode="json") | {"format_version": 3, "method": "grpo"}
    Path("run.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    choice = kit.Choice(config=Path("run.yaml"))
    for run in (recipe, kit.resolve(kit.CATALOG.select("grpo", choice), choice)):
        assert [member.settings.advantage for member in run.task.members.values()] == ["by_mean", "standard"]
        assert run.settings.learning_rate == recipe.settings.learning_rate


@pytest.mark.parametrize(("settings", "expected"), [({}, [2 / 3, 1 / 3]), ({"data_weights": [1, 3]}, [0.25, 0.75])])
def test_a_tasks_loss_counts_by_its_share_of_the_problems_and_not_of_the_tokens(files, settings, expected):
    recipe, rows = loaded(files, **settings)
    groups = recipe.roll_out([rows.train[0], rows.train[-1]], kit.scripted(lambda *_: "billing"), Step())
    for group in groups:
        recipe.method.credit(group)
        for sample in group.samples:
            sample.advantages = np.ones(sample.length)
    shares = [
        [term.share(sample) for group in groups for sample in group.samples]
        for term in terms_of(recipe, Step())
        if term.name == "policy"
    ]
    assert [sum(w.sum() for w, _ in of) / sum(d for _, d in of) for of in shares] == pytest.approx(expected)


def test_a_task_too_rare_for_every_rollout_counts_as_one_problem_when_it_is_drawn(files):
    recipe, rows = loaded(files, data_weights=[99, 1], problems=10)
    (group,) = recipe.roll_out([rows.train[-1]], kit.scripted(lambda *_: "1"), Step())
    recipe.method.credit(group)
    group.samples[0].advantages = np.ones(group.samples[0].length)
    _, term = (term for term in terms_of(recipe, Step()) if term.name == "policy")
    assert term.share(group.samples[0])[0] == pytest.approx(0.1)


def test_the_plan_counts_each_tasks_own_samples(cli, models, files):
    sizes = kit.sets(tasks__tickets__group_size=10, tasks__sums__group_size=2, data_weights="[1,3]", problems=4)
    out = cli("train", "grpo", "--model", models(), "--data", files[0], "--data", files[1], *sizes, "--dry-run").out
    assert "samples_per_rollout: 16\n" in out


def test_spine_without_labels_says_what_changed_in_each_task():
    data = [kit.write_jsonl(f"{name}.jsonl", [{"question": f"{name} {n}"} for n in range(3)]) for name in "ab"]
    recipe, rows = loaded(data, "spine", tasks={"a": {"labels": ["yes", "no"]}, "b": {"checker": "math"}})
    before, after = (
        recipe.harness.solve(rows.held_out, kit.scripted(lambda prompt, _, a=a: a if "yes" in prompt else "\\boxed{1}"))
        for a in ("yes", "no")
    )
    text = "\n".join(recipe.task.describe_change(rows.held_out, before, after))
    assert "a: The voted answer changed on 3 of 3" in text and "b: The voted answer changed on 0 of 3" in text
    assert text.count("Agreement is not accuracy") == 1


def test_a_mixture_distilled_from_a_mixture_resumes_with_each_tasks_teacher_wording(cli, models, files):
    cli(*command(models, "grpo", files), "--steps", 0, "--out", "teacher")
    train = (*command(models, "grpo", files, tasks__sums__prompt="Sum: {question}"), "--distill", "teacher")
    assert all(line["loss/distill"] for line in killed_and_resumed(cli, train))
