"""Public schemas, scoring and prediction."""

import csv
import io
import json
import re
from itertools import cycle

import datasets
import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.data.questions import Question
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.spine.builtin import running_sum, spellings, sums
from PIL import Image


def read(source, purpose="eval", **settings):
    return load(kit.make_recipe("spine", **settings), [str(source)], purpose)


@pytest.mark.parametrize(
    ("source", "rows", "with_choices", "with_images"),
    [
        ("math500/test.jsonl", 300, 0, 0),
        ("ttrl", 175, 0, 0),
        ("mawps/test.jsonl", 400, 0, 0),
        ("arc@all", 800, 800, 0),
        ("mmlu/test", 300, 300, 0),
        ("medqa/test.jsonl", 200, 200, 0),
        ("math_vision/test.jsonl", 100, 33, 100),
    ],
)
def test_real_samples_read_score_and_survive_prepare(cli, samples, source, rows, with_choices, with_images):
    problems = read(samples / source)
    assert len(problems) == rows
    assert sum(bool(p.choices) for p in problems) == with_choices
    assert sum(bool(p.images) for p in problems) == with_images
    assert not any("<image" in p.question for p in problems)
    ideal = [{"outputs": [f"So \\boxed{{{p.answer}}}."]} for p in problems]
    assert kit.make_recipe("spine").score(problems, ideal)["pass@1"].value == 1
    cli("prepare", "spine", "--data", samples / source, "--out", "prepared.jsonl")
    assert read("prepared.jsonl") == problems
    assert read("prepared.jsonl", "train") == read(samples / source, "train")
    assert all(p.answer is None for p in read("prepared.jsonl", "train"))


def test_upstream_schemas_without_a_sample(cli, tmp_path):
    (tmp_path / "imgs/xmlab1").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(scan := tmp_path / "imgs/xmlab1/source.jpg")
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate(["muon", "gluon", "pion"], 1)}
    rows = [
        {"Question": "Which carries light?", "Correct Answer": "photon", **wrong, "Record ID": "gpqa"},
        {"pubid": 7, "question": "Does it?", "context": {"contexts": ["One.", "Two."]}, "final_decision": "no"},
        {"QUESTION": "Does it?", "CONTEXTS": ["One.", "Two."], "MESHES": [], "final_decision": "maybe"},
        {"img_name": "xmlab1/source.jpg", "question": "What modality?", "answer": "X-Ray", "q_lang": "en"},
        {"img_name": "xmlab1/source.jpg", "question": "什么?", "answer": "是", "q_lang": "zh"},
        {
            "question": "Which?\nAnswer Choices: (A) cyst (B) stone",
            "options": {"A": "cyst", "B": "stone"},
            "images": ["xmlab1/source.jpg"] * 2,
            "label": "B",
        },
    ]
    problems = gpqa, pubmed, original, slake, expert = read(kit.write_jsonl("rows.jsonl", rows))
    assert gpqa.choices["ABCD".index(gpqa.answer)] == "photon" and gpqa.id == "gpqa"
    assert pubmed == Question(id="7", question="One.\nTwo.\n\nDoes it?", choices=["yes", "no", "maybe"], answer="B")
    assert (original.question, original.answer) == (pubmed.question, "C")
    assert (slake.images, slake.answer) == ([str(scan)], "X-Ray")
    assert (expert.question, len(expert.images), expert.answer) == ("Which?", 2, "B")
    assert len(read("rows.jsonl", language="")) == 6
    cli("prepare", "spine", "--data", "rows.jsonl", "--out", "prepared.jsonl")
    assert read("prepared.jsonl") == problems


def test_a_saved_dataset_with_embedded_images_or_an_image_folder(tmp_path):
    Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "PNG")
    row = {"question": "<image1> How many?", "image": "gone.jpg", "decoded_image": {"bytes": buffer.getvalue()}}
    datasets.Dataset.from_list([row]).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved")[0].images[0].startswith("data:")
    file = kit.write_jsonl(tmp_path / "rows.jsonl", [{"question": "How many?", "image": "a.png"}])
    with pytest.raises(UserError, match=r"rows\.jsonl, line 1: the image 'a\.png' is not in"):
        read(file)
    (tmp_path / "unzipped").mkdir()
    (tmp_path / "unzipped/a.png").write_bytes(buffer.getvalue())
    assert read(file, image_folder=str(tmp_path / "unzipped"))[0].images == [str(tmp_path / "unzipped/a.png")]


ROWS = [
    {"id": "007", "question": "Half of 1, exactly?", "choices": [], "answer": "0.5"},
    {"id": "b", "question": "Grass is", "choices": ["red", "green"], "answer": "B"},
    {"id": "c", "question": "Unlabelled?", "choices": [], "answer": ""},
]


def test_a_csv_gives_the_same_problems(tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([["ID", "Question", "Choices", "Answer"], *(row.values() for row in ROWS)])
    assert read(tmp_path / "rows.csv") == read(kit.write_jsonl(tmp_path / "rows.jsonl", ROWS))


def test_a_bad_label_is_refused_by_evaluation_and_unseen_by_training(tmp_path):
    file = kit.write_jsonl(tmp_path / "rows.jsonl", [ROWS[1] | {"answer": "Z"}])
    assert read(file, "train") == read(file, "predict")
    with pytest.raises(UserError, match="line 1: the answer 'Z' is none of the 2 choices"):
        read(file)


def test_saved_text_is_scored_over_the_labelled_rows(cli):
    texts = [["\\boxed{3}", "\\boxed{1/2}", "\\boxed{0.5}", "hm"], ["A", "A", "green", "hm"], ["\\boxed{1}"] * 4]
    files = ("--data", kit.write_jsonl("rows.jsonl", ROWS), "--predictions", "saved.jsonl")
    kit.write_jsonl("saved.jsonl", [{"outputs": row} for row in texts])
    metrics = json.loads(cli("eval", "spine", *files, "--json").out)["metrics"]
    expected = {"pass@1": 3 / 8, "majority_vote": 1 / 2, "majority_share": 2 / 3, "parse_rate": 5 / 6}
    assert {name: m["value"] for name, m in metrics.items()} == pytest.approx(expected | {"labelled_share": 2 / 3})
    kit.write_jsonl("saved.jsonl", [{"outputs": row, "voters": 3} for row in texts])
    assert "prediction for id 007 is malformed" in cli("eval", "spine", *files, code=2).err


def test_a_prediction_is_the_vote_with_its_share():
    recipe = kit.make_recipe("spine", eval_votes=4, eval={"temperature": 0.6})
    problem = Question(id="q", question="Grass is", choices=["red", "green"], answer="B")
    (output,) = recipe.harness.solve([problem], kit.scripted(iter(["B", "A", "hm", "B. green", "A", "B"])))
    row = recipe.answer(problem, output)
    assert (row["answer"], row["choice"], row["vote_share"], row["greedy_answer"]) == ("B", "green", 0.5, "A")
    assert row["response"] == "B. green"
    metrics = recipe.harness.score([problem], [output])
    assert [metrics[name].value for name in ("pass@1", "greedy", "majority_vote")] == [1, 0, 1]
    row = recipe.answer(problem, *recipe.harness.solve([problem], kit.scripted(cycle(["hm"]))))
    assert (row["answer"], row["choice"], row["vote_share"]) == (None, None, 0)


@pytest.mark.parametrize("task", [running_sum, spellings])
def test_the_tiny_splits_are_apart_and_the_warm_up_sees_only_the_training_one(task):
    test, validation, train = ({row["question"] for row in task.rows(name)} for name in task.SPLITS)
    assert len(test) == 1000 and len(test | validation | train) == len(test) + len(validation) + len(train)
    spec = kit.make_recipe("spine", data=f"builtin:{next(iter(task.SPLITS))}").tiny_model()
    assert {spec.conversation(i)[0].text for i in range(300)} <= train


def test_built_in_sums_are_right_and_no_split_has_anothers():
    assert all(int(r["answer"]) == sum(map(int, r["question"])) % 10 for r in running_sum.rows("running-sum/test"))
    rows = [row for name in sums.SPLITS for row in sums.rows(name)]
    terms = [frozenset(map(int, re.findall(r"\d+", row["prompt"][-1]["content"]))) for row in rows]
    assert len(set(terms)) == 600 and [str(sum(pair)) for pair in terms] == [row["answer"] for row in rows]


def test_a_reply_that_ends_a_chat_is_not_the_question(tmp_path):
    chat = [{"role": "user", "content": "Six sevens?"}, {"role": "assistant", "content": "42"}]
    assert read(kit.write_jsonl(tmp_path / "a.jsonl", [{"prompt": chat}]), "train")[0].question == "Six sevens?"
    with pytest.raises(UserError, match=r"line 1.*role 'user'"):
        read(kit.write_jsonl(tmp_path / "b.jsonl", [{"prompt": chat[1:]}]), "train")
