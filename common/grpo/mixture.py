"""A task made of tasks. Each is a whole recipe, set up as it would be alone, and gets the problems of its files."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.fitting import Profile, profile_of
from ..data.grouping import file_names, fitting_tasks, subject_of
from ..data.questions import Question
from ..grading.labels import label_key
from ..grammar import Grammar
from ..harness import Harness, Prompts
from ..method import Method
from ..metrics import Metric, Metrics, Tally, fraction, quantity
from ..model_interface import Chat, Sampler
from ..recipe import Recipe
from ..rows.row import Row
from ..samples import DEFAULT_POLICY, Conversation, Group, Sample
from ..stages import TinyModel
from ..system.errors import UserError, log
from ..task import Ability, Known, Output, Purpose, Step, Task
from .config import QuestionSettings, task_values


def members_of(recipe: Recipe) -> list[Recipe]:
    """The recipes of a run's tasks: itself, unless it has several."""
    return list(recipe.task.members.values()) if isinstance(recipe.task, Mixture) else [recipe]


def samples_per_rollout(recipe: Recipe) -> int:
    """The most that a rollout draws. In a mixture, the mean over rollouts."""
    if not isinstance(task := recipe.task, Mixture):
        return recipe.settings.problems * recipe.method.samples_per_problem()
    each = (share * task.members[name].method.samples_per_problem() for name, share in task.shares().items())
    return round(recipe.settings.problems * sum(each))


def note_files(groups: Iterable[Group], problems: Iterable[Any]) -> None:
    """Name each group's file in its `info`, for the curves and the transcripts."""
    files = {problem.id: problem.from_file for problem in problems}
    for group in groups:
        if file := files.get(group.problem):
            group.info.setdefault("file", file)


def by_file(problems: Sequence[Any], metrics: Metrics) -> Metrics:
    """`METRIC/FILE`, for each metric that is a mean over all rows. Rows of a single file keep every metric."""
    files = [problem.from_file for problem in problems]
    plain = {name: metric for name, metric in metrics.items() if "/" not in name}
    if len(set(files)) == 1:
        return {f"{name}/{files[0]}": metric for name, metric in plain.items() if files[0]}
    return {
        f"{name}/{file}": _mean([item for item, of in zip(metric.items, files, strict=True) if of == file], [metric])
        for name, metric in plain.items()
        if len(metric.items) == len(files) and abs(sum(metric.items) / len(files) - metric.value) < 1e-9
        for file in dict.fromkeys(files)
    }


def _mean(items: Sequence[float], like: Iterable[Metric]) -> Metric:
    return fraction(items) if all(metric.is_fraction for metric in like) else quantity(items)


class Mixture(Task[QuestionSettings, Question]):
    def __init__(self, recipe: Recipe, members: Mapping[str, Recipe]) -> None:
        self.members, self.first = members, next(iter(members.values()))
        self.name, self.settings, self.state = recipe.name, recipe.settings, recipe.state
        for shared in ("fields", "transductive", "keeps_cells"):
            setattr(self, shared, getattr(self.first, shared))
        self.headline = _common([member.headline for member in members.values()])
        self._matched: dict[str, str] = {}
        for name, member in members.items():
            member.settings.task = name  # Of a file whose rows name their tasks, it then reads its own.
        self._store_settings()

    def _store_settings(self) -> None:
        """The run's settings hold each task's, with what its rows have settled, such as the labels."""
        for name, member in self.members.items():
            self.settings.tasks[name] |= task_values(member.settings)
        self.settings.constrain = any(member.settings.constrain for member in self.members.values()) or None

    def make_harness(self) -> Harness:
        self.harness = _Routing(self)
        return self.harness

    def shares(self) -> dict[str, float]:
        """Each task's fraction of a rollout's problems."""
        tasks, weights = self.settings.tasks, self.settings.data_weights
        files = list(zip(file_names(self.settings.data), weights, strict=False))
        parts = {
            name: sum(weight for file, weight in files if file in entry["files"]) if weights else entry["share"]
            for name, entry in tasks.items()
        }
        return {name: part / sum(parts.values()) for name, part in parts.items()}

    # Routing

    def for_problem(self, problem: Question) -> Any:
        return self.members[problem.from_task]

    def training(self, name: str) -> Recipe:
        """A task's recipe, with its state held within the run's, so that checkpoints keep it."""
        member, states = self.members[name], self.state.setdefault("tasks", {})
        if states.get(name) is not member.state:
            member.restore(states.get(name, {}))
            states[name] = member.state
        return member

    def split(self, problems: Sequence[Question]) -> Iterator[tuple[Recipe, list[int], list[Question]]]:
        """Each task that has any of the problems, with their places and those problems."""
        for name, member in self.members.items():
            if places := [place for place, problem in enumerate(problems) if problem.from_task == name]:
                yield member, places, [problems[place] for place in places]

    def for_source(self, source: str, name: str) -> tuple[str, Task]:
        """The mixture itself reads a file whose rows name their tasks, as a run's test rows do."""
        if name in self.members:
            return name, self.members[name]
        if source not in self._matched:
            self._matched[source] = self._match(source, name)
        return self._matched[source], self.members.get(self._matched[source], self)

    def _match(self, source: str, name: str) -> str:
        """By the names under `files`, then by what the rows hold, then by a likeness of names."""
        for task, member in self.members.items():
            if name in self.settings.tasks[task]["files"] or source in member.settings.data:
                return task
        found, has_rows = [], False
        for task, member in self.members.items():  # Each task reads the file with its own columns.
            profile = profile_of(source, member.settings.columns, "test", reads_labels=not self.transductive)
            if "from_task" in profile.columns:
                return ""
            has_rows |= bool(profile.columns)
            found += [task] * (profile.kind != "unreadable" and task in fitting_tasks(profile, self._profiles()))
        subjects = {task: map(subject_of, self.members[task].settings.data) for task in found or self.members}
        found = [task for task, named in subjects.items() if subject_of(source) in named] or list(subjects)
        if not has_rows:
            return next(iter(self.members))  # Reading it then says what is wrong with it.
        if len(found) > 1:
            raise UserError(
                f"{source} could belong to the task {' or '.join(found)}. Name it after its task, as in "
                f"{found[0]}-test{Path(source).suffix}, or in eval and predict add --set task={found[0]}."
            )
        log.info(f"{source} belongs to the task {found[0]}.")
        return found[0]

    def _profiles(self) -> dict[str, Profile]:
        """What each task's answers look like. Only the settings are read, since the training files may be gone."""
        profiles = {}
        for name, member in self.members.items():
            settings = member.settings
            answers = [*map(label_key, settings.labels), *(settings.reply_schema or {}).get("properties", ())]
            options = settings.checker == "choice" and not settings.labels
            kind = "options" if options else settings.checker if settings.uses_checker else "unknown"
            profiles[name] = Profile(kind, Counter(answers))
        return profiles

    # What the core and the stages ask of a task

    @property
    def gives_columns(self) -> bool:
        return any(member.gives_columns for member in self.members.values())

    def read(self, row: Row, purpose: Purpose) -> Iterable[Question]:
        raise row.error(f"'from_task' must be one of {', '.join(self.members)}. Correct it.")

    def survey(self, problems: list[Question], purpose: Purpose) -> None:
        for member, _, share in self.split(problems):
            member.survey_all(share, purpose)
        self._store_settings()

    def settle_confinement(self, problems: list[Question]) -> None:
        """Each task has settled its own."""

    def check(self, purpose: Purpose) -> None:
        for member in self.members.values():
            member.check_all(purpose)

    def side_files(self) -> list[Path]:
        return [file for member in self.members.values() for file in member.side_files()]

    def user_code(self) -> list[str]:
        named = (spec for member in self.members.values() for spec in member.all_user_code() if spec != member.origin)
        return list(dict.fromkeys(named))

    def counters(self) -> dict[str, int]:
        counted = [member.counters() for member in self.members.values()]
        return {name: sum(counts.get(name, 0) for counts in counted) for counts in counted for name in counts}

    def generated_tokens(self) -> int:
        return max(member.generated_tokens() for member in self.members.values())

    def tiny_model(self) -> TinyModel:
        return self.first.tiny_model()

    def lacks(self, ability: Ability) -> str | None:
        return self.first.lacks(ability)

    def lacks_headline(self, problems: Sequence[Question]) -> str | None:
        return self.first.lacks_headline(problems)

    def describe_change(
        self, problems: Sequence[Question], before: Sequence[Output], after: Sequence[Output]
    ) -> list[str]:
        """Each task's lines under its name. A closing line that they all share is said once."""
        told = {
            share[0].from_task: member.describe_change(share, [before[i] for i in places], [after[i] for i in places])
            for member, places, share in self.split(problems)
        }
        endings = {lines[-1] for lines in told.values() if lines}
        shared = list(endings) if len(endings) == 1 else []
        return [f"{name}: {line}" for name, lines in told.items() for line in lines if line not in shared] + shared

    def rewards_attempts(self) -> bool:
        return self.first.rewards_attempts()

    def conversation(self, problem: Question) -> Conversation:
        return self.for_problem(problem).conversation(problem)

    def contexts(self, problem: Question, purpose: Purpose) -> list[Conversation]:
        return self.for_problem(problem).all_contexts(problem, purpose)

    def shortest_reply(self, problem: Question) -> str | None:
        return self.for_problem(problem).shortest_reply(problem)

    def confining(self, problem: Question) -> Grammar | None:
        return self.for_problem(problem).confining(problem)

    def known(self, problem: Question) -> Known:
        return self.for_problem(problem).known(problem)

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        return self.for_problem(problem).answer(problem, output)

    def headline_of(self, metrics: Metrics) -> str:
        return "mean_reward" if "mean_reward" in metrics and self.headline == "accuracy" else self.headline

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """Each file's metrics, and their means over all rows. In the headline, a row counts by its own task's."""
        pooled: dict[str, list[tuple[list[int], Metric]]] = {}
        apart, headlines = Metrics(), []
        for member, places, share in self.split(problems):
            metrics = member.harness.score(share, [outputs[place] for place in places])
            apart |= by_file(share, metrics)
            for name, metric in metrics.items():
                pooled.setdefault(name, []).append((places, metric))
            if (name := member.headline_of(metrics)) in metrics:
                headlines.append((name, (places, metrics[name])))
        if headlines:
            pooled[_common([self.headline, *(name for name, _ in headlines)])] = [part for _, part in headlines]
        return {name: _pooled(parts) for name, parts in pooled.items()} | apart


def _common(headlines: Sequence[str]) -> str:
    return headlines[0] if len(set(headlines)) == 1 else "mean_reward"


def _pooled(parts: Sequence[tuple[list[int], Metric]]) -> Metric:
    """One mean over the rows of several tasks, with its items in the rows' order."""
    items = sorted(pair for places, metric in parts for pair in zip(places, metric.items, strict=False))
    return _mean([item for _, item in items], (metric for _, metric in parts)) if parts[1:] and items else parts[0][1]


def _sampling_of(member: Recipe) -> dict[str, Any]:
    return {name: getattr(member.settings, name) for name in ("max_new_tokens", "temperature", "top_p", "top_k")}


class _Routing(Harness):
    """Runs each task's problems through that task's harness and method, under its sampling settings."""

    task: Mixture

    def _each(
        self, problems: Sequence[Question], work: Callable[[Recipe, list[int], list[Question]], list[Any]]
    ) -> list[Any]:
        results: dict[int, Any] = {}
        for member, places, share in self.task.split(problems):
            results |= zip(places, work(member, places, share), strict=True)
        return [results[place] for place in range(len(problems))]

    def draw(
        self, problems: Sequence[Any], sampler: Sampler, n: int, prompts: Prompts = (), policy: str = DEFAULT_POLICY
    ) -> list[list[Sample]]:
        def drawn(member: Recipe, places: list[int], share: list[Question]) -> list[list[Sample]]:
            options: dict[str, Any] = {"prompts": [prompts[place] for place in places]} if prompts else {}
            with sampler.using(**_sampling_of(member)):
                return member.draw(share, sampler, n, **options)

        return self._each(problems, drawn)

    def under_training_prompt(self, problem: Any, sample: Sample, chat: Chat) -> Sample:
        return self.task.for_problem(problem).harness.under_training_prompt(problem, sample, chat)

    def rollout(self, method: Method, problems: Sequence[Any], sampler: Sampler, step: Step) -> list[Group]:
        groups = []
        for member, _, share in self.task.split(problems):
            name, tally = share[0].from_task, Tally()

            def upcoming(count: int, name: str = name) -> list[Question]:
                return [problem for problem in step.upcoming(count) if problem.from_task == name]

            with sampler.using(**_sampling_of(member)):
                drawn = self.task.training(name).roll_out(share, sampler, replace(step, tally=tally, upcoming=upcoming))
            note_files(drawn, share)
            for group in drawn:
                group.info["from_task"] = name
            groups += drawn
            step.tally.merge(tally)
            for metric, entry in tally.entries.items() if len(member.settings.data) == 1 else ():
                step.tally.add(f"{metric}/{share[0].from_file}", *entry)
        return groups

    def review(self, metrics: dict[str, float]) -> str | None:
        return self.task.training(next(iter(self.task.members))).harness.review(metrics)

    def solve(self, problems: Sequence[Any], sampler: Sampler) -> list[Output]:
        def solved(member: Recipe, places: list[int], share: list[Question]) -> list[Output]:
            with sampler.using(max_new_tokens=self.settings.eval.max_new_tokens or member.settings.max_new_tokens):
                return [output | {"from_task": share[0].from_task} for output in member.harness.solve(share, sampler)]

        return self._each(problems, solved)
