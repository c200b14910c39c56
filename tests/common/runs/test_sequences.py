"""Random sequences of commands. No file of the user's changes, and each finished run keeps its weights."""

import io
import random
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import contract
import kit
import pytest
import torch
from grpo_recipes.cli import main
from grpo_recipes.common.evaluation.solving import locate_model
from grpo_recipes.common.runs.folder import RunFolder
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.weights.loading import load_model

RUNS = ("a", "b", "c")
PLACES = (
    "",
    "model",
    "best",
    "evals",
    "code",
    "rollouts",
    "checkpoints",
    "checkpoints/rl",
    "stages/rl",
    "stages/start/model",
)


def succeeds(*words):
    """Anything but success or a refusal is a fault."""
    with redirect_stdout(io.StringIO()), redirect_stderr(err := io.StringIO()):
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            assert stop.code == 2, err.getvalue()
            return False
    return True


def weights_of(run):
    return load_model(locate_model(None, run), Settings()).state_dict()


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_no_sequence_of_commands_loses_a_file_or_a_model(cli, models, seed):
    draw, flags = random.Random(seed), contract.small_flags(models())
    Path("project").mkdir()
    Path("project/run.json").write_text('{"status": "mine"}')
    Path("project/config.yaml").write_text("mine: true")
    user_files = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    finished, done = {}, []

    def train(out=None):
        start = ("--model", draw.choice([*finished, *finished, models(), "project"])) if finished else ()
        shape = kit.sets(lora_rank=draw.choice([0, 2]), learning_rate=0.02, seed=draw.randrange(99))
        out = out or draw.choice([*RUNS, "project"])
        return out, ("train", "expo", *flags, *start, *shape, "--steps", 1, "--out", out, "--overwrite")

    def extend():
        run = draw.choice(list(finished))
        return run, ("train", "expo", "--out", run, "--resume", "--steps", len(contract.history(run)) + 1)

    def write():
        run, rows = draw.choice(list(finished)), ("--data", "rows.jsonl")
        words = draw.choice(
            [("prepare", "expo", *rows), ("predict", "expo", "--run", run, *rows), ("report", run), ("export", run)]
        )
        ours = draw.choice(RunFolder(Path(run)).saved())
        return None, (*words, "--out", draw.choice([*user_files, ours, "out.jsonl", f"{run}/evals/out.jsonl"]))

    def plant():
        file = Path(draw.choice(list(finished)), draw.choice(PLACES), draw.choice(["README.md", "mine.json"]))
        if file.parent.parts[1:2] != ("checkpoints",) or file.suffix != ".md":  # TRL writes a card there.
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(draw.random()))
            user_files[file] = file.read_bytes()

    for number in range(14):
        target, words = train(RUNS[0]) if number == 0 else draw.choice([train, train, extend, write])()
        done.append(words)
        if succeeds(*words) and target:
            finished[target] = weights_of(target)
        assert {file: file.read_bytes() for file in user_files} == user_files, done
        for run, expected in finished.items():
            assert all(torch.equal(tensor, expected[name]) for name, tensor in weights_of(run).items()), done
        plant()
    assert len(finished) > 1
