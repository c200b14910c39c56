"""Layouts of real files, and the conventions that only a whole file shows. The rows are model-written."""

import csv
import json
import zipfile
from pathlib import Path

import kit
import pytest
from grpo_recipes.common.data import intake, text
from grpo_recipes.common.data.folders import files_of
from grpo_recipes.common.data.problems import load, load_splits
from grpo_recipes.common.evaluation.predictions import read_predictions
from grpo_recipes.common.rows.cells import unpacked
from grpo_recipes.common.runs.results import Evaluation
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.convrec.items import named
from PIL import Image

TREES = ["larch", "rowan", "yew"]
SUMS = "question,answer\n" + "".join(f"Double {n}.,{2 * n}\n" for n in range(1, 5))


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Saves rows or text under a name, and gives the problems in it."""
    monkeypatch.chdir(tmp_path)

    def run(content, name="rows.jsonl", method="expo", purpose="prepare", source=None, **settings):
        if content is not None:
            save(name, content)
        return load(kit.make_recipe(method, **settings), [source or name], purpose)

    return run


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    content = "".join(json.dumps(row) + "\n" for row in content) if isinstance(content, list) else content
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def turns(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[i % 2], content: value} for i, value in enumerate(texts)]


def shared(*texts):
    return turns(*texts, role="from", content="value", names=("human", "gpt"))


def answers(problems):
    return [problem.answer for problem in problems]


def winners(problems):
    return [problem.responses[problem.preferred[0] - 1] for problem in problems]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"instruction": "Add them.", "input": "3, 6", "output": "3 + 6 = \\boxed{9}"}, "Add them.\n\n3, 6"),
        ({"instruction": "Add 3 and 6.", "input": "", "output": "9", "text": "Add 3 and 6. 9"}, "Add 3 and 6."),
        ({"instruction": "How many?", "context": "Nine geese.", "response": "9"}, "Nine geese.\n\nHow many?"),
        ({"question": "Add them.", "input": "3, 6", "answer": 9}, "Add them.\n\n3, 6"),
        ({"query": "3 + 6?", "response": "Add them.\nThe answer is: 9"}, "3 + 6?"),
        ({"conversations": shared("3 + 6?", "Add them.\n#### 9")}, "3 + 6?"),
        ({"messages": turns("3 + 6?", "<think>Add.</think><answer>9</answer>")}, "3 + 6?"),
        ({"prompt": turns([{"type": "text", "text": "3 + 6?"}]), "reward_model": {"ground_truth": 9}}, "3 + 6?"),
        ({"prompt": "3 + 6?", "reward_model": "{'ground_truth': '9'}"}, "3 + 6?"),
        ({"problem": "3 + 6?", "solution": "#### Working\nAdd them.\n#### Result\n\\boxed{9}"}, "3 + 6?"),
        ({"problem": "3 + 6?", "answer": "['9']"}, "3 + 6?"),
    ],
)
def test_each_layout_gives_the_whole_question_and_its_gold(read, row, question):
    (problem,) = read([row])
    assert (problem.question, problem.answer) == (question, "9")


def test_earlier_turns_are_kept_and_a_later_reply_is_not_shown(read):
    rows = [
        {"system": "Be brief.", "messages": turns("I have 4.", "Yes.", "Double it.", "\\boxed{8}")},
        {"system": "Be brief.", "history": [["I have 4.", "Yes."]], "instruction": "Double it.", "output": "8"},
    ]
    for problem in read(rows):
        assert problem.history == [{"role": "system", "content": "Be brief."}, *turns("I have 4.", "Yes.")]
        assert (problem.question, problem.answer) == ("Double it.", "8")
    (query,) = read([{"conversations": shared("Refund?", "deny")}], method="trimpi")
    assert (query.query, query.answer) == ("Refund?", "deny")
    (query,) = read([{"instruction": "Decide.", "input": "Refund?", "output": "deny"}], method="trimpi")
    assert query.query == "Decide.\n\nRefund?"


def test_images_in_typed_parts_are_kept_and_a_cut_one_is_refused(read):
    Image.effect_noise((80, 80), 50).save("whole.jpg")
    save("cut.jpg", Path("whole.jpg").read_bytes()[:1200])

    def rows(name):
        parts = [{"type": "image_url", "image_url": {"url": name}}, {"type": "text", "text": "How many?"}]
        return [{"messages": turns(parts), "answer": 1}]

    assert read(rows("whole.jpg"))[0].images == [str(Path("whole.jpg").resolve())]
    with pytest.raises(UserError, match=r"line 1: cannot use the image .*cut\.jpg"):
        read(rows("cut.jpg"))


def test_dotted_names_reach_into_cells(read):
    columns = {"question": "Task.parts.0", "answer": "meta.Key"}
    (problem,) = read([{"task": {"parts": ["3 + 6?"]}, "meta": {"key": 9}}], columns=columns)
    assert (problem.question, problem.answer) == ("3 + 6?", "9")


def test_a_column_named_as_the_answer_is_never_added_to_the_question(read):
    (problem,) = read([{"question": "3 + 6?", "context": "9"}], columns={"answer": "context"})
    assert (problem.question, problem.answer) == ("3 + 6?", "9")


def test_a_reward_gets_raw_cells_which_survive_prepare_and_count_as_data(read):
    rows = [{"prompt": turns(f"Reach {n}."), "Target": n, "options": {"most": 3}} for n in (7, 8)]
    problems = read(rows, method="grpo", reward="own:score")
    assert problems[0].chat and not problems[0].choices
    assert problems[0].cells().items() >= {"Target": 7, "options": {"most": 3}}.items()
    again = read([problem.record() for problem in problems], method="grpo", reward="own:score")
    assert [problem.record() for problem in again] == [problem.record() for problem in problems]

    def fingerprints(**settings):
        for note in "ab":
            save("noted.jsonl", [{"question": f"Double {n}.", "answer": 2 * n, "note": note} for n in range(4)])
            yield load_splits(kit.make_recipe("grpo", data="noted.jsonl", eval_data=[], **settings)).fingerprint()

    assert (len(set(fingerprints())), len(set(fingerprints(reward="own:score")))) == (1, 2)


def test_hidden_labels_leave_no_column_that_could_hold_one(read):
    row = {"question": "3 + 6?", "Answer": 9, "gt": 9, "extra_info": {"answer": 9}, "topic": "sums"}
    assert read([row], method="grpo", purpose="predict")[0].columns == {"topic": "sums"}


@pytest.mark.parametrize(
    "cells",
    [
        {"Choice1": "larch", "Choice2": "rowan", "Choice3": "yew", "answer": 2},
        {"option_0": "larch", "option_1": "rowan", "option_2": "yew", "answer": 1},
        {"OptionA": "larch", "OptionB": "rowan", "OptionC": "yew", "Correct": "OptionB"},
        {"options": ["(a) larch", "(b) rowan", "(c) yew"], "answer": "(b) rowan"},
        {"options": "a ) larch , b ) rowan , c ) yew", "correct": "b"},
        {"options": "A. larch\nB. rowan\nC. yew", "answer": "Option B"},
        {"choices": "larch|rowan|yew", "answer": "rowan"},
        {"choices": "['larch' 'rowan'\n 'yew']", "answer": "B"},
        {"choices": "{'text': array(['larch', 'rowan', 'yew'], dtype=object)}", "answer": "B"},
    ],
)
def test_options_in_any_form(read, cells):
    (problem,) = read([{"question": "Which has red berries in clusters?", **cells}])
    assert (problem.choices, problem.answer) == (TREES, "B")


def test_a_printed_list_is_never_joined_or_shortened():
    assert unpacked("""[{'a': "it's"}\n {'a': 'x y'}]""") == [{"a": "it's"}, {"a": "x y"}]
    assert unpacked("[1.5 -2. 3e-05]") == [1.5, -2, 3e-05]
    assert unpacked("['a' 'b' ... 'z']") == "['a' 'b' ... 'z']"


def quiz(labels, choices=TREES):
    return [{"question": f"Tree {n}?", "choices": choices, "answer": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("rows", "settings", "letters", "said"),
    [
        (quiz([1, 2, 3]), {}, "ABC", "index from 1"),
        (quiz([1, 2, 0]), {}, "BCA", "index from 0"),
        (quiz([1, 2]), {"label_base": 1}, "AB", "index from 1"),
        (quiz([2, 9], [9, 2, 4]), {}, "BA", "its text"),
        (quiz(["A", "O"], ["O", "A", "B"]), {}, "BA", "its text"),
        (quiz(["A", "C"], ["O", "A", "B"]), {}, "AC", "its letter"),
        (quiz(["A"], ["O", "A", "B"]), {"answer_kind": "text"}, "B", ""),
        (quiz(["C", "larch"]), {}, "CA", ""),
    ],
)
def test_how_answers_name_an_option_is_decided_for_the_file(read, notices, rows, settings, letters, said):
    problems = read(rows, **settings)
    assert answers(problems) == list(letters)
    assert said in notices.text
    assert read([problem.record() for problem in problems]) == problems


def pairs(labels, names=("response_a", "response_b"), label="label"):
    return [{"prompt": f"Say {n}.", names[0]: "one", names[1]: "two", label: value} for n, value in enumerate(labels)]


@pytest.mark.parametrize(
    ("content", "name", "method", "setting"),
    [
        (quiz([1, 2]), "a.jsonl", "spine", "label_base=0 or --set label_base=1"),
        (quiz([0, 1, 3]), "a.jsonl", "spine", "line 1 names an option by its index from 0, but line 3"),
        (quiz(["A"], ["O", "A", "B"]), "a.jsonl", "spine", "answer_kind=text"),
        (pairs([1, 1]), "a.jsonl", "brrm", "label_base"),
        (pairs([0, 2]), "a.jsonl", "brrm", "label_base"),
        (pairs([1, 0], ("response_1", "response_2")), "a.jsonl", "brrm", "label_base=0"),
        ("question;answer\nRoot of 2?;1,414\n", "a.csv", "expo", "decimal_mark"),
        ("question;answer\nHalve 3.;1,5\nHalve 5.;2.5\nHalve 7.;3,5\n", "a.csv", "expo", "decimal_mark"),
    ],
)
def test_what_a_file_leaves_open_is_refused_even_when_bad_rows_are_skipped(read, content, name, method, setting):
    with pytest.raises(UserError, match=setting):
        read(content, name, method, bad_rows="skip")


@pytest.mark.parametrize(
    "rows",
    [
        pairs([1, 0]),
        pairs([2.0, 1.0]),
        pairs(["model_b", "tie (bothbad)", "model_a"], label="winner"),
        pairs(["B>A", "A>B"], ("response_A", "response_B")),
        pairs([1, 0], ("response_0", "response_1"), "better_response_id"),
        [{"prompt": "Say.", "responses": ["one", "two"], "label": n} for n in (1, 0)],
        [
            {"prompt": '["Say."]', "response_a": '["one"]', "response_b": '["two"]'}
            | {"winner_model_a": a, "winner_model_b": b, "winner_tie": 1 - a - b}
            for a, b in ((0, 1), (0, 0), (1, 0))
        ],
        [
            {"conversation_a": turns("Say.", "one"), "conversation_b": turns("Say.", "two"), "winner": winner}
            for winner in ("model_b", "tie", "model_a")
        ],
        [
            {"conversations": shared("Say."), "chosen": shared("", good)[1], "rejected": shared("", bad)[1]}
            for good, bad in (("two", "one"), ("one", "two"))
        ],
    ],
)
def test_preferences_are_never_inverted(read, rows):
    problems = read(rows, method="brrm")
    assert winners(problems) == ["two", "one"]
    assert read([problem.record() for problem in problems], method="brrm", label_base=0) == problems


def test_a_comparison_keeps_both_halves_of_its_prompt_and_equal_responses_are_named(read, notices):
    row = {"context": "It rains.", "question": "A coat?", "chosen": "Yes", "rejected": "Yes"}
    assert read([row], method="brrm")[0].prompt == "It rains.\n\nA coat?"
    assert "identical, so a judge can only guess: rows.jsonl, line 1" in notices.text


@pytest.mark.parametrize(
    ("cells", "mark", "settings", "expected"),
    [
        (["1,414", "0,5", "1.200"], ";", {}, ["1.414", "0.5", "1200"]),
        (["1.234,5", "-3,5 kg"], "\t", {}, ["1234.5", "-3.5 kg"]),
        (["1,414", "0.5"], ";", {}, ["1414", "0.5"]),
        (['"1,414"'], ",", {}, ["1414"]),
        (["1.414"], ";", {}, ["1.414"]),
        (["1,414"], ";", {"decimal_mark": "comma"}, ["1.414"]),
        (["2,5"], ";", {"decimal_mark": "point"}, ["2,5"]),
    ],
)
def test_the_decimal_mark_is_decided_for_the_file(read, cells, mark, settings, expected):
    table = f"question{mark}answer\n" + "".join(f"Value {n}?{mark}{cell}\n" for n, cell in enumerate(cells))
    problems = read(table, "a.csv", **settings)
    assert answers(problems) == expected
    if "point" not in settings.values():
        assert read([problem.record() for problem in problems], **settings) == problems


@pytest.mark.parametrize("cell", ["#DIV/0!", "#NV", "#WERT!", "NaN", "2-Jan"])
def test_what_a_spreadsheet_left_in_place_of_a_gold_is_refused(read, cell):
    with pytest.raises(UserError, match=f"line 6: .*{cell}"):
        read(f"{SUMS}Halve 1.,{cell}\n", "a.csv", "spine")


def test_float32_golds_are_read_as_typed(read):
    import pyarrow.parquet

    gold = pyarrow.array([{"ground_truth": 0.7}], pyarrow.struct({"ground_truth": pyarrow.float32()}))
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["7 / 10?"], "reward_model": gold}), "a.parquet")
    assert answers(read(None, "a.parquet")) == ["0.7"]


def test_stray_quotes_lose_no_row(read):
    rows = ['"Six feet, in yards?\t2', "Halve 4.\t2", 'A quarter of 8"\t2']
    questions = [problem.question for problem in read("\n".join(["question\tanswer", *rows]), "a.tsv")]
    assert questions == [row[:-2] for row in rows]
    assert read('question,answer\n"Ox" has how many letters?,2\n', "a.csv")[0].question.startswith('"Ox" has')
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        read('question,answer\n"Halve 4.,2\nHalve 6.,3\nHalve 8" of rope.,4\n', "a.csv")


def test_encodings(read, monkeypatch):
    assert read("question,answer\nIs €1 more?,no\n", "a.csv")[0].question == "Is €1 more?"
    for sentence, encoding in (
        ("Чему равна половина от восьми?", "cp1251"),
        ("八的一半是多少", "gbk"),
        ("Ile złotych kosztuje żółta łódź? Płacę pięć.", "cp1250"),
    ):
        assert read(f"question,answer\n{sentence},4\n".encode(encoding), f"{encoding}.csv")[0].question == sentence
    for size in (8, *range(40, 60, 4)):
        monkeypatch.setattr(text, "SAMPLE_BYTES", size)
        assert read("question,answer\n" + "Is €€€ more?,no\n" * 9, f"{size}.csv")[-1].question == "Is €€€ more?"


@pytest.mark.parametrize(
    "document",
    [
        '{"name": "sums", "rows": [\n{"question": "One?", "answer": 1},\n{"question": "Two?", "answer": 2}\n]}',
        '{"question": "One?",\n "answer": 1}\n{"question": "Two?",\n "answer": 2}\n',
        '{"question": {"0": "One?", "1": "Two?"}, "answer": {"0": 1, "1": 2}}',
        f"{json.dumps(turns('One?', '1'))}\n{json.dumps(turns('Two?', '2'))}\n",
    ],
)
def test_json_in_any_shape(read, document):
    assert [(p.question, p.answer) for p in read(document, "a.json")] == [("One?", "1"), ("Two?", "2")]


def test_a_text_file_is_a_list_of_questions(read):
    lines = ['"Why" has how many letters?', "Add 2, 3; then halve it."]
    assert [problem.question for problem in read("\n\n".join(lines), "a.txt", "spine")] == lines


def test_a_workbooks_sheet_is_found_or_named(read, notices):
    def cell(value):
        kind = f'"float" office:value="{value}"' if not isinstance(value, str) else '"string"'
        return f"<table:table-cell office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"

    header = ["Question", "Answer"]
    sheets = {"Notes": [["Read me"]], "Easy": [["Spring"], header, ["Halve 3.", 1.5]], "Hard": [header, ["2^5?", 32]]}
    body = "".join(
        f'<table:table table:name="{name}">'
        + "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
        + "</table:table>"
        for name, rows in sheets.items()
    )
    with zipfile.ZipFile("a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f"<office:spreadsheet>{body}</office:spreadsheet>")
    assert answers(read(None, "a.ods")) == ["1.5"]
    assert "Passed over: a.ods@Notes; a.ods@Hard" in notices.text
    assert answers(read(None, "a.ods@Hard")) == ["32"]
    with pytest.raises(UserError, match="not a readable workbook"):
        read("nothing", "b.xlsx")


@pytest.mark.parametrize(
    ("names", "source", "trained", "evaluated"),
    [
        (["train.csv", "test.csv", "dev.csv"], "set", [0], [1]),
        (["train/a.csv", "train/b.csv", "test/a.csv"], "set", [0, 1], [2]),
        (["rows.csv", "myTestSet.csv"], "set/*.csv", [0], [1]),
        (["contest.csv", "latest.csv"], "set", [0, 1], [0, 1]),
        (["test-1.csv", "test-2.csv"], "set", [0, 1], [0, 1]),
        (["train.csv", "val.csv"], "set@validation", [1], [1]),
        (["a.csv", ".old/a.csv", "._a.csv", "__MACOSX/a.csv", "a.csv.bak"], "set", [0], [0]),
    ],
)
def test_a_folder_gives_the_files_of_one_split(read, names, source, trained, evaluated):
    for number, name in enumerate(names):
        save(f"set/{name}", f"question,answer\nWhich file?,{number}\n")
    for purpose, expected in (("train", trained), ("eval", evaluated)):
        assert answers(read(None, source=source, purpose=purpose)) == list(map(str, expected))
    assert len(files_of(source)) == len(names)


def test_one_notice_names_unread_columns_and_files(read, notices, monkeypatch):
    save("set/notes.docx", "x")
    read("question,problem,answer,Hint,Empty\nHalve 4.,Other,2,Divide,\n", "set/a.csv", source="set", purpose="predict")
    (notice,) = notices.messages
    assert notice.endswith("not shown to the model: 'problem'; 'Hint'. Passed over: notes.docx.")
    monkeypatch.setattr(intake, "SECONDS_BETWEEN_LINES", -1)
    read(SUMS, "a.csv")
    assert "4 rows so far" in notices.text


@pytest.mark.parametrize(
    ("listed", "said"),
    [
        ("Glass Tide, A (2001)", "A Glass Tide (2001)"),
        ("Ferryman, The (Passeur, Le) (1988)", "the ferryman (1988)"),
        ("Orage, L' (1960)", "L'Orage (1960)"),
        ("Nine (a.k.a. N1ne) (1990)", "Nine (1990)"),
    ],
)
def test_movielens_titles(listed, said):
    assert named(listed).matches(named(said), 0)
    assert not named(listed).matches(named("Glass Tide, A Sequel (2001)"), 100)


@pytest.mark.parametrize(
    ("name", "catalog"), [("a.csv", "id,title\n3.0,Reeds\n4.0,Salt\n"), ("a.dat", "3::Reeds::Drama\n4::Salt::Drama\n")]
)
def test_ids_saved_as_floats_name_their_items(read, name, catalog):
    save(name, catalog)
    with Path("rows.csv").open("w") as file:
        csv.writer(file).writerows([["dialogue", "targets"], ["One?", "4.0"], ["Two?", "3, 4"], ["Two!", "[3. 4.]"]])
    problems = read(None, "rows.csv", "convrec", catalog=name)
    assert [[item.title for item in p.targets] for p in problems] == [["Salt"], *[["Reeds", "Salt"]] * 2]


def test_predictions_are_matched_by_id(read):
    problems = read([{"id": name, "question": name, "answer": 1} for name in "pqr"])

    def matched(ids):
        save("said.jsonl", [{"id": name, "outputs": [str(name)]} for name in ids])
        return [output["outputs"][0] for output in read_predictions(Path("said.jsonl"), problems)]

    assert matched("rpq") == list("pqr")
    with pytest.raises(UserError, match="no line with the id q"):
        matched("ppr")
    problems = read([{"ticket": name, "question": name, "answer": 1} for name in "pqr"])
    assert matched("rpq") == list("pqr") and matched([2, 0, 1]) == list("012")
    with pytest.raises(UserError, match=r"columns\.id=NAME"):
        matched("zxy")


def test_copies_of_a_problem_do_not_narrow_any_interval(read):
    def bounds(copies):
        rows = [{"question": f"Say {n}.", "answer": n, "level": n % 2} for n in range(12) for _ in range(copies)]
        problems = read(rows)
        outputs = [{"outputs": [f"\\boxed{{{int(p.answer) % 5}}}"]} for p in problems]
        metrics = Evaluation.of(kit.make_recipe("expo"), "saved", problems, outputs).metrics
        return {(name, end): value for name, mean in metrics.items() for end, value in mean.as_dict().items()}

    assert bounds(8) == pytest.approx(bounds(1))
