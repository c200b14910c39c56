"""A whole run: check, then each stage that is not finished yet, then the report."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.problems import write_problems
from ..evaluation.solving import evaluate_model, fitting, locate_model
from ..recipe import Recipe
from ..runs import rounding, starts, trust, weights
from ..runs.code import keep_code
from ..runs.collapse import has_collapsed
from ..runs.folder import Mode, RunFolder, config_of
from ..runs.models import other_models
from ..runs.provenance import provenance
from ..runs.report.findings import review
from ..runs.report.page import write_report
from ..runs.results import Evaluation
from ..runs.resuming import Resumption, check_resume, steps_taken
from ..sampling.engines.choosing import expecting
from ..stages import Preference, Preparation, Reinforcement, Stage, Supervised
from ..system import world
from ..system.errors import log
from ..system.files import read_jsonl, write_json
from ..text.chat import Chat
from ..weights.loading import load_chat
from ..weights.locating import policy_folders
from . import drift
from .checkpoints import restore_state, tidy
from .job import Job
from .plan import active_stages
from .reinforce import run_reinforcement
from .supervised import run_preference, run_supervised
from .trackers import tracking
from .validation import RunRows


@contextmanager
def _restoring_random_state() -> Iterator[None]:
    """The trainers seed the global random generators, so the caller's state is put back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@_restoring_random_state()
def train(recipe: Recipe, rows: RunRows, run: RunFolder, mode: Mode = "new", strict: bool = False) -> None:
    """With `strict`, resuming refuses any changed setting that affects training."""
    world.start()
    if mode == "overwrite" and world.on_main(run.exists):
        return replace_run(recipe, rows, run, "new")
    record = provenance(recipe, rows, world.size()) | rows.hashes(recipe)
    resumes = mode == "resume" and world.on_main(run.exists)
    source = (resumes and weights.resumed_start(run)) or locate_model(recipe, recipe.settings.model)
    if resumes:
        world.on_main(lambda: weights.check_start(run, source))
    chat = load_chat(source, recipe.settings)
    rows = replace(
        rows,
        train=fitting(recipe, chat, rows.train, "train"),
        held_out=fitting(recipe, chat, rows.held_out, "eval"),
        validation=fitting(recipe, chat, rows.validation, "eval"),
    )
    stages = active_stages(recipe, rows.train)

    def open_folder() -> bool:
        """Whether anything is left to do."""
        run.take()
        run.check("resume" if resumes else "new")
        if resumes:
            return _reopen(recipe, run, stages, record, check_resume(run, recipe, rows, record, strict))
        run.begin(record)
        return True

    status = None
    try:
        if not world.on_main(open_folder):
            return None
        status = "failed"
        if resumes and world.on_main(lambda: starts.changes(recipe, run)):
            _rescore_earlier_evaluations(recipe, run, rows, chat)
        world.on_main(lambda: _record_run(recipe, run, rows))
        job = Job("", recipe, run, chat, source)
        job.start = world.on_main(lambda: starts.keep_start(run, source, recipe.settings.model == "tiny", job.merge))
        with expecting([recipe.workload()]), tracking(recipe):
            _run_stages(job, stages, rows)
        status = "finished"
        world.on_main(lambda: run.update(status=status))
        world.on_main(lambda: write_report([run.path], run.report))
    except KeyboardInterrupt:
        status = status and "interrupted"
        raise
    finally:
        run.close(status)


def replace_run(recipe: Recipe, rows: RunRows, old: RunFolder, mode: Mode) -> None:
    """Begin or resume the run that takes the place of `old` when it finishes."""

    def open_folder() -> None:
        old.take()
        starts.shelter_children(old)
        if mode == "new":
            old.begin_replacement()

    world.start()
    try:
        world.on_main(open_folder)
        train(recipe, rows, old.replacement, mode)
    except BaseException:
        if world.is_main() and old.has_replacement():
            log.info(f"{old.path} holds the earlier run until the new one has finished.")
        raise
    finally:
        old.close(None)
    world.on_main(lambda: trust.remember(recipe, old))
    world.on_main(lambda: write_report([old.path], old.report))


def _reopen(recipe: Recipe, run: RunFolder, stages: list[Stage], record: dict[str, Any], found: Resumption) -> bool:
    changes = [*map(str, found.changes), *starts.changes(recipe, run)]
    if found.done:
        for change in changes:
            log.warning(f"Changed since the run finished: {change}.")
        log.info(f"{run.path} is finished. A larger --steps extends it.")
        trust.remember(recipe, run)
        run.save_config(config_of(recipe))
        if not run.report.exists():
            write_report([run.path], run.report)
        return False
    starts.shelter_children(run)
    for name in set(run.finished_stages()) - set(found.finished_stages):
        restore_state(run, name, recipe.settings.steps_per_rollout)
    extends = any(isinstance(stage, Reinforcement) and stage.name not in found.finished_stages for stage in stages)
    if extends and run.holds(run.model):
        weights.keep_finished(run, has_collapsed(run))
        run.forget_evaluation("unconfined")
    if changes:
        _forget_stale(run, stages)
    stage = next((later.name for later in stages if later.name not in found.finished_stages), None)
    place = f"{stage} step {steps_taken(run, stage) + 1}" if stage else "the last evaluation"
    for change in changes:
        log.warning(f"Changed, and in force from {place}: {change}.")
    run.reopen(
        finished_stages=found.finished_stages,
        data_hash=record["data_hash"],
        validation_hash=record["validation_hash"],
        changes=[*run.record()["changes"], *(f"From {place}: {change}" for change in changes)],
    )
    return True


def _forget_stale(run: RunFolder, stages: list[Stage]) -> None:
    """Remove the files of stages that have no checkpoint yet, since they were made under the old settings."""
    for stage in stages:
        if stage.name not in run.finished_stages() and not steps_taken(run, stage.name):
            run.remove(run.stages / stage.name)
    if not any(isinstance(stage, Reinforcement) and steps_taken(run, stage.name) for stage in stages):
        run.forget_evaluation("before")


def _rescore_earlier_evaluations(recipe: Recipe, run: RunFolder, rows: RunRows, chat: Chat) -> None:
    """After the user's code has changed, rescore the earlier evaluations, so that later ones can be compared."""

    def saved_outputs() -> None:
        for name in ("base", "before", *run.finished_evaluations()):
            if earlier := run.evaluation(name):
                lines = read_jsonl(run.evals / f"{name}.jsonl")
                outputs = [{key: value for key, value in line.items() if key != "score"} for line in lines]
                label = {"checkpoint": earlier["checkpoint"]} if "checkpoint" in earlier else {}
                run.save_evaluation(name, Evaluation.of(recipe, earlier["model"], rows.held_out, outputs), **label)

    world.on_main(saved_outputs)
    if rows.validation and (best := world.on_main(lambda: weights.best_score(run))):
        found = evaluate_model(recipe, rows.validation, str(run.best), chat).summary()
        world.on_main(lambda: write_json(run.best / weights.VALIDATION, found | {"checkpoint": best["checkpoint"]}))


def _record_run(recipe: Recipe, run: RunFolder, rows: RunRows) -> None:
    run.save_config(config_of(recipe))
    run.update(recipe=recipe.origin or recipe.name, validation_rows=len(rows.validation), rows_misread=False)
    run.update(folder=str(run.path), policies=list(recipe.method.policies()), models=other_models(recipe))
    if example := recipe.task.example():
        run.update(example=example)
    trust.remember(recipe, run)
    keep_code(recipe, run)
    write_problems(run.held_out, rows.held_out)


def _run_stages(job: Job, stages: list[Stage], rows: RunRows) -> None:
    run, reference = job.run, None
    previous: Supervised | Preference | None = None
    reinforces = any(isinstance(stage, Reinforcement) for stage in stages)

    def measure(name: str, problems: list[Any], model: str, **more: Any) -> None:
        if problems and not world.on_main(lambda: run.has_evaluation(name)):
            confine, is_start = name != "unconfined", name in ("base", "before")
            evaluation = evaluate_model(job.recipe, problems, model, job.chat, confine, is_start)
            world.on_main(lambda: run.save_evaluation(name, evaluation, **more))

    if not reinforces:
        measure("before", rows.held_out, job.start)
    elif job.recipe.settings.warm_start.data:
        measure("base", rows.held_out, job.start)
    for stage in stages:
        if job.trackers:
            job.trackers.end(last=False)
        job.name, folder = stage.name, run.stages / stage.name
        if isinstance(stage, Preference):
            reference = reference or job.start
        if stage.name not in world.on_main(run.finished_stages):
            world.on_main(partial(_check_rounding, job, stage, previous))
            world.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))  # noqa: B023
            _run_stage(job, stage, rows, folder, reference or job.start)
            world.on_main(lambda: run.finish_stage(job.name))
        world.on_main(lambda: tidy(run, job.name, isinstance(stage, Reinforcement)))  # noqa: B023
        if isinstance(stage, Supervised | Preference):
            job.start, previous = str(folder / "model"), stage
    if not reinforces:
        world.on_main(lambda: job.store_model(job.start, run.model))
        label = world.on_main(lambda: weights.last(run).label())
        drift.measure(job)
        measure("validation", rows.validation, str(run.model), checkpoint=label)
        measure("unconfined", rows.held_out if job.recipe.settings.constrain else [], str(run.model), checkpoint=label)
        measure("after", rows.held_out, str(run.model), checkpoint=label)
    world.on_main(lambda: _describe_change(job.recipe, run, rows.held_out))
    world.on_main(lambda: review(run))
    if job.trackers:
        job.trackers.end(last=True)


def _describe_change(recipe: Recipe, run: RunFolder, problems: list[Any]) -> None:
    names = ["base" if run.has_evaluation("base") else "before", "after"]
    if recipe.task.lacks_headline(problems) and all(map(run.has_evaluation, names)):
        before, after = (list(read_jsonl(run.evals / f"{name}.jsonl")) for name in names)
        run.update(unlabelled_summary=recipe.task.describe_change(problems, before, after))


def _check_rounding(job: Job, stage: Stage, previous: Supervised | Preference | None) -> None:
    """Frozen weights under adapters may be held in 4 or 16 bits. They must still hold what was learned before."""
    settings = job.recipe.settings
    if isinstance(stage, Preparation) or not rounding.rounds_frozen(settings) or steps_taken(job.run, stage.name):
        return
    if not (settings if isinstance(stage, Reinforcement) else stage.settings).lora_rank or policy_folders(job.start):
        return
    if previous:
        if previous.settings.lora_rank or settings.quantize:  # Otherwise its own passes rounded it in the same way.
            rounding.check_frozen(job.run, Path(job.start), job.start, settings)
    elif parent := starts.parent_model(job.run):
        rounding.check_frozen(*parent, job.start, settings)


def _prepare(run: RunFolder, stage: Preparation, folder: Path) -> None:
    with run.writing_stage():
        stage.run(folder)


def _run_stage(job: Job, stage: Stage, rows: RunRows, folder: Path, reference: str) -> None:
    if isinstance(stage, Supervised | Preference):
        drift.note_base(job)
    match stage:
        case Preparation():
            world.on_main(lambda: _prepare(job.run, stage, folder))
        case Supervised():
            run_supervised(job, stage)
        case Preference():
            run_preference(job, stage, reference)
        case Reinforcement():
            run_reinforcement(job, replace(rows, train=stage.problems(job.run.stages)) if stage.problems else rows)
