"""A whole run: check, then each stage that is not finished yet, then the report."""

import shutil
from pathlib import Path

from transformers.integrations import get_reporting_integration_callbacks

from .. import world
from ..data.problems import Splits, write_problems
from ..errors import UserError, first_line
from ..evaluation import evaluate_model, fitting, locate_model
from ..files import replacing_folder
from ..model.engines import wants_vllm
from ..model.loading import adapter_base, load_chat
from ..recipe import Recipe
from ..runs.folder import Mode, RunFolder
from ..runs.provenance import provenance
from ..runs.report import write_report
from ..stages import Preference, Preparation, Reinforcement, Stage, Supervised
from .plan import active_stages, check_processes
from .reinforce import run_reinforcement
from .stage import Job
from .supervised import run_preference, run_supervised


def train(recipe: Recipe, splits: Splits, run: RunFolder, mode: Mode = "new") -> None:
    settings = recipe.settings
    world.start()
    wants_vllm(settings)
    _check_trackers(settings.report_to)
    record = provenance(recipe, splits, world.size())
    world.on_main(lambda: run.check(recipe, record, mode))
    source = _kept_start(run, mode) or locate_model(recipe, settings.model)
    chat = load_chat(source, settings)
    splits = Splits(fitting(recipe, chat, splits.train, "train"), fitting(recipe, chat, splits.held_out, "eval"))
    stages = active_stages(recipe, splits.train)
    check_processes(recipe, stages, world.size(), world.sharded())

    if world.on_main(lambda: run.open(recipe, record, mode)) == "finished":
        run.close("finished")
        return
    try:
        world.on_main(lambda: write_problems(run.held_out, splits.held_out))
        job = Job("", recipe, run, chat, source)
        job.start = world.on_main(lambda: _keep_start(job))
        _run_stages(job, stages, splits)
    except BaseException as error:
        run.close("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
        raise
    world.on_main(lambda: write_report([run.path], run.report))
    run.close("finished")


def _check_trackers(names: list[str]) -> None:
    try:
        for tracker in get_reporting_integration_callbacks(names):
            tracker()
    except (ValueError, RuntimeError, ImportError) as error:
        raise UserError(f"Setting report_to: {first_line(error)}") from error


def _kept_start(run: RunFolder, mode: Mode) -> str | None:
    kept = run.stages / "start" / "model"
    return str(kept) if mode == "resume" and kept.exists() else None


def _keep_start(job: Job) -> str:
    """A tiny model or an adapter is copied into the run, which then depends on no cache or other run."""
    kept = job.run.stages / "start" / "model"
    if not kept.exists():
        if job.recipe.settings.model == "tiny":
            with replacing_folder(kept) as folder:
                shutil.copytree(job.start, folder, dirs_exist_ok=True)
        elif adapter_base(job.start):
            job.store_model(job.start, kept)
        else:
            return job.start
    return str(kept)


def _run_stages(job: Job, stages: list[Stage], splits: Splits) -> None:
    run, reference = job.run, None
    reinforces = any(isinstance(stage, Reinforcement) for stage in stages)

    def measure(name: str, model: str) -> None:
        if not world.on_main(lambda: run.has_evaluation(name)):
            evaluation = evaluate_model(job.recipe, splits.held_out, model, job.chat)
            world.on_main(lambda: run.save_evaluation(name, evaluation))

    if not reinforces:
        measure("before", job.start)
    for stage in stages:
        job.name, folder = stage.name, run.stages / stage.name
        if isinstance(stage, Preference):
            reference = reference or job.start
        if stage.name not in world.on_main(run.finished_stages):
            world.on_main(lambda: folder.mkdir(parents=True, exist_ok=True))  # noqa: B023
            _run_stage(job, stage, splits, folder, reference or job.start)
            world.on_main(lambda: run.finish_stage(job.name))
        if isinstance(stage, Supervised | Preference):
            job.start = str(folder / "model")
    if not reinforces:
        world.on_main(lambda: job.store_model(job.start, run.model))
        measure("after", str(run.model))


def _run_stage(job: Job, stage: Stage, splits: Splits, folder: Path, reference: str) -> None:
    match stage:
        case Preparation():
            world.on_main(lambda: stage.run(folder))
        case Supervised():
            run_supervised(job, stage)
        case Preference():
            run_preference(job, stage, reference)
        case Reinforcement():
            run_reinforcement(job, splits)
