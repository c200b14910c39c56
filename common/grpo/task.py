"""The question task: a question or a conversation, judged by a checker, by the user's rewards, or by both."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from string import ascii_uppercase
from typing import Any, ClassVar, TypeVar

from ..data.images import picture
from ..data.problems import subset
from ..data.questions import QUESTION_FIELDS, Labels, Question, read_question
from ..data.slots import filled, slots_in
from ..data.sources import BUILTIN
from ..data.turns import conversation_of
from ..grading import rewards
from ..grading.answers import final_answer
from ..grading.checkers import BUILT_IN, Checker, OptionChecker, make_checker
from ..grading.fitting import check_golds, checker_for_questions, settle_labels, warn_unless_math
from ..grading.objects import MAX_FIELDS, described, field_scores, json_value, schema_of
from ..grading.options import lettered
from ..grammar import Grammar
from ..harness import Harness
from ..metrics import Metrics, fraction
from ..model_interface import Sampler
from ..rows.row import Row, RowError
from ..samples import Conversation, Group, Sample, user
from ..settings.fields import fill
from ..system.errors import RunError, UserError
from ..task import Ability, Known, Output, Purpose, Step, Task, truncation_rate
from . import reply_grammars
from .config import NeedsAnswers, QuestionSettings, around
from .episode_rewards import broken_in
from .episodes import EpisodeHarness
from .rewarding import KEPT_FOR_REWARDS, Rewarder
from .situations import SEEDS, Situation, without_prompt

Q = TypeVar("Q", bound=QuestionSettings)
GOLDS_TRIED = 30
_ALL_OR_NOTHING = ("math", "text", "choice")


class QuestionTask(Task[Q, Question]):
    fields: ClassVar[dict[str, tuple[str, ...]]] = {**QUESTION_FIELDS, "q_lang": ()}
    episodes: EpisodeHarness | None = None
    """The harness, where the settings name tools, an environment or an agent."""
    rewarder: Rewarder

    def make_harness(self) -> Harness:
        self.episodes = EpisodeHarness(self) if self.settings.plays else None
        self.rewarder = self.episodes.rewarder if self.episodes else Rewarder(self)
        return self.episodes or super().make_harness()

    # Data

    @property
    def gives_columns(self) -> bool:
        return self.rewarder.has_rewards

    def labels_for(self, purpose: Purpose) -> Labels:
        """Whether rows must have answers, may have them, or are read without."""
        settings = self.settings
        if purpose == "predict":
            return "optional" if settings.self_contained else "hidden"
        unchecked = settings.self_contained or (settings.reward and rewards.CHECKER not in settings.reward)
        needless = unchecked or settings.distill.enabled
        return "optional" if needless and not isinstance(settings, NeedsAnswers) else "required"

    def read(self, row: Row, purpose: Purpose) -> Iterator[Question]:
        settings = self.settings
        if settings.language and row.text("q_lang", settings.language) != settings.language:
            return
        checker, labels = settings.checker if settings.uses_checker else "", self.labels_for(purpose)
        slots = slots_in(settings.prompt) + slots_in(settings.choice_prompt)
        if purpose != "predict":
            slots += slots_in(settings.distill.prompt) + slots_in(settings.distill.choice_prompt)
        slots += slots_in(getattr(settings, "hint_prompt", None), "answer") if labels != "hidden" else ()
        self._has_users_rows |= not row.source.startswith(BUILTIN)
        try:
            problem = read_question(row, labels, checker, settings.image_folder, slots, settings.plays)
        except RowError:
            if not settings.self_contained or row.has("question") or row.has("instruction"):
                raise
            problem = without_prompt(row, labels)
        yield Situation(**vars(problem)) if settings.self_contained else problem

    def builtin(self, name: str) -> Iterable[dict[str, Any]] | None:
        return [{"seed": seed} for seed in SEEDS[name]] if self.episodes and name in SEEDS else None

    def survey(self, problems: list[Question], purpose: Purpose) -> None:
        settings, free = self.settings, [problem for problem in problems if not problem.choices]
        answers = [gold for problem in free for gold in problem.golds()[: 1 if settings.labels else None]]
        if not answers and (self.transductive or purpose == "predict"):
            self._require_checker(free)
        if settings.checker == "choice" and free:
            if self.transductive and not settings.labels:
                raise UserError(f"{self.name} reads no labels, so checker=choice needs them: --set labels=[a,b].")
            settings.labels = settle_labels(settings.labels, answers, training=purpose == "train")
        if not (answers and settings.uses_checker):
            return
        if settings.checker == "json" and settings.json_fields is None and not self.transductive:
            settings.set_json_fields(described(schema_of(list(map(json_value, answers)))))
        needs_schema = settings.constrain is not False and not settings.reply_schema
        if settings.checker == "json" and not self.transductive and needs_schema:
            reply_grammars.infer_schema(list(map(json_value, answers)), settings)
        if not self._surveyed:
            self._surveyed = True
            if settings.checker == "math":
                warn_unless_math(answers)
            tried = subset([problem for problem in free if problem.answer is not None], GOLDS_TRIED)
            verdicts = [(problem.id, problem.answer or "", self._accepts_gold(problem)) for problem in tried]
            check_golds(settings.checker, verdicts, strict=settings.checker in BUILT_IN)

    def _require_checker(self, problems: list[Question]) -> None:
        """Ask for a checker if none is set and none could be inferred from the questions."""
        settings = self.settings
        unset = "checker" not in settings.model_fields_set and settings.uses_checker
        if not (unset and self._has_users_rows) or settings.env or settings.agent:
            return
        if problems and checker_for_questions([problem.question for problem in problems]) is None:
            raise UserError(
                f"The questions, such as '{problems[0].question[:60]}', do not show what kind of answer they have"
                f"{f', and {self.name} reads no labels' * self.transductive}. List the classes to choose from with "
                "--set labels=[a,b], or add --set checker=math, checker=text or checker=json."
            )

    def _accepts_gold(self, problem: Question) -> bool:
        checker, gold = self.checker_for(problem), problem.answer or ""
        for reply in (fill(checker.template, answer=gold), gold):
            with suppress(RunError):  # The user's checker need not expect a reply without its marks.
                if self.is_right(problem, reply):
                    return True
        return False

    _surveyed = False
    _has_users_rows = False

    def user_code(self) -> list[str]:
        checker = [self.settings.checker] * (self.settings.checker not in BUILT_IN)
        return [*super().user_code(), *filter(rewards.is_code, self.settings.reward), *checker]

    def side_files(self) -> list[Path]:
        return [*super().side_files(), *rewards.rubrics(self.settings.reward)]

    def check(self, purpose: Purpose) -> None:
        """Loads the user's code, so that a mistake in it shows at once."""
        super().check(purpose)
        self.checker_for(Question(id="", question=""))
        if purpose != "predict":
            self.rewarder.judges  # noqa: B018

    # Prompts and answers

    def checker_for(self, problem: Question) -> Checker:
        settings = self.settings
        if settings.checker not in BUILT_IN:
            return self._custom_checker
        if problem.choices:
            return OptionChecker(problem.choices, settings.answer_format)
        return make_checker(settings.checker, settings.answer_format, settings.labels, problem.question)

    def gradable(self, problem: Question, text: str, truncated: bool) -> str:
        """The text to grade. Empty for a truncated math reply with no marked answer: its last number is no result."""
        by_prose = self.settings.checker == "math" and self.settings.answer_format == "plain" and not problem.choices
        return "" if truncated and by_prose and final_answer(text) is None else text

    def _gradable(self, problem: Question, output: Output) -> list[str]:
        flags = chain(output.get("truncated") or (), repeat(False))
        return [self.gradable(problem, text, cut) for text, cut in zip(output["outputs"], flags, strict=False)]

    def shortest_reply(self, problem: Question) -> str | None:
        """None with a custom checker, environment or agent, which may derive the answer from a shorter reply."""
        settings = self.settings
        if not settings.uses_checker or settings.checker not in BUILT_IN or settings.env or settings.agent:
            return None
        gold = min(problem.golds(), key=len, default=None)
        if gold and settings.checker == "json" and not problem.choices:
            return json.dumps(json_value(gold), ensure_ascii=False, separators=(",", ":"))
        return gold

    @cached_property
    def _custom_checker(self) -> Checker:
        return make_checker(self.settings.checker)

    def conversation(self, problem: Question) -> Conversation:
        wording = self.settings.choice_prompt if problem.choices else self.settings.prompt
        return self.reworded(problem, wording or around("", self.checker_for(problem).instruction))

    def reworded(self, problem: Question, wording: str, **slots: object) -> Conversation:
        """The earlier turns, then a user message with the images and the template `wording` filled in."""
        options, settings = lettered(problem.choices), self.settings
        question = problem.question if "{choices}" in wording or not options else f"{problem.question}\n\n{options}"
        values = problem.prompt_values | {"question": question, "choices": options}
        values |= {"labels": ", ".join(settings.labels), "fields": ", ".join(settings.json_fields or ())}
        message = user(*map(picture, problem.images), filled(wording, values | slots))
        conversation = conversation_of(problem.history, message, problem.after_question, problem.tools)
        return self.episodes.with_tools(conversation) if self.episodes else conversation

    def apply_template(
        self,
        conversation: Conversation,
        position: int = 0,
        values: Mapping[str, str] | None = None,
        skip_if: Callable[[str, str], bool] | None = None,
    ) -> Conversation:
        """Put the prompt template around the first (0) or last (-1) user message, unless `skip_if(old, new text)`."""
        if not (users := [index for index, message in enumerate(conversation) if message.role == "user"]):
            return conversation
        message = conversation[index := users[position]]
        text = self.conversation(Question(id="", question=message.text, prompt_values=dict(values or {})))[-1].text
        if skip_if and skip_if(message.text, text):
            return conversation
        return [*conversation[:index], message.with_text(text), *conversation[index + 1 :]]

    def grammar(self, problem: Question) -> Grammar | None:
        return reply_grammars.grammar_of(problem, self.settings)

    def gold_reply(self, problem: Question) -> str | None:
        return reply_grammars.gold_reply(problem, self.settings)

    def confines_by_default(self, problems: list[Question]) -> bool:
        """Not where the user's rewards read the reply, or the prompt asks for working."""
        settings = self.settings
        checked = settings.checker in ("choice", "json") and not settings.reward
        if not (checked or settings.reply_schema) or any(
            reply_grammars.asks_for_working(p, settings) for p in problems
        ):
            return False
        return super().confines_by_default(problems)

    def lacks(self, ability: Ability) -> str | None:
        if ability == "known answers" and self.labels_for("train") == "hidden":
            return "it trains without reading any label"
        return None

    def known(self, problem: Question) -> Known:
        checker, answer = self.checker_for(problem), problem.answer or ""
        hint = around("" if problem.choices else self.settings.checker, checker.hint, bool(self.settings.json_fields))
        working, right = partial(checker.working, answer), partial(self.is_right, problem)
        derives = partial(checker.derives, answer)
        if self.confining(problem) and not self.settings.reply_pattern:  # It is then taught as the grammar writes it.
            return Known(
                self.gold_reply(problem) or answer, "\n{answer}", hint, working, right, derives, problem.solution
            )
        return Known(answer, checker.template, hint, working, right, derives, problem.solution)

    def is_right(self, problem: Question, text: str) -> bool | None:
        """None if there is no gold answer, or if the comparison timed out."""
        credit = self._credit(problem, text)
        return None if credit is None else credit == 1

    # Rewards

    def reward(self, problem: Question, sample: Sample) -> float | None:
        return self.checker_reward(problem, self.gradable(problem, sample.text, sample.truncated))

    def checker_reward(self, problem: Question, text: str) -> float | None:
        credit = self._credit(problem, text)
        return credit if credit is None or self.settings.partial_credit else float(credit == 1)

    def _credit(self, problem: Question, text: str) -> float | None:
        checker = self.checker_for(problem)
        credits = [checker.credit(gold, text) for gold in problem.golds()]
        return None if None in credits and 1 not in credits else max((c or 0.0 for c in credits), default=None)

    def reward_groups(self, problems: Sequence[Question], groups: Sequence[Group], step: Step[Question]) -> None:
        self.rewarder.reward_groups(problems, groups, step)

    # Evaluation and use

    def output(self, samples: Sequence[Sample], sampler: Sampler) -> Output:
        """Includes the token ids if a reward function or a teacher may need them and the model has real ones."""
        asked = (self.settings.reward or self.settings.distill.enabled) and getattr(sampler.chat, "has_ids", True)
        return super().output(samples, sampler) | ({"completion_ids": [s.ids for s in samples]} if asked else {})

    def verdicts(self, problems: Sequence[Question], outputs: Sequence[Output]) -> list[list[bool | None]]:
        """Whether each output is correct. An episode that the model broke counts as wrong."""
        return [
            [
                not broken and self.is_right(problem, text)
                for text, broken in zip(self._gradable(problem, output), broken_in(output), strict=True)
            ]
            for problem, output in zip(problems, outputs, strict=True)
        ]

    def headline_of(self, metrics: Metrics) -> str:
        """The mean reward of an environment or agent takes precedence over the checker's accuracy."""
        earned = self.episodes and self.headline == "accuracy" and "mean_reward" in metrics
        return "mean_reward" if earned else self.headline

    def score(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        metrics: Metrics = {}
        if self.settings.uses_checker:
            pairs = zip(problems, self.verdicts(problems, outputs), strict=True)
            if shares := [marks.count(True) / len(marks) for problem, marks in pairs if problem.answer is not None]:
                metrics["accuracy"] = fraction(shares)
            metrics["parse_rate"] = fraction(
                fmean(self.checker_for(problem).extract(text) is not None for text in self._gradable(problem, output))
                for problem, output in zip(problems, outputs, strict=True)
            )
        partly = self._partly_right(problems, outputs) if self.settings.checker not in _ALL_OR_NOTHING else {}
        return self.rewarder.metrics(problems, outputs) | metrics | truncation_rate(outputs) | partly

    def _partly_right(self, problems: Sequence[Question], outputs: Sequence[Output]) -> Metrics:
        """The mean credit, and each JSON field's share of right replies over the rows whose answer has it."""
        rows = [(p, o["outputs"]) for p, o in zip(problems, outputs, strict=True) if p.answer is not None]
        credits = [[self._credit(problem, text) or 0.0 for text in texts] for problem, texts in rows]
        is_json = self.settings.checker == "json"
        if not (rows and is_json) and all(credit in (0, 1) for per_row in credits for credit in per_row):
            return {}
        shares: dict[str, list[float]] = {}
        for problem, texts in (row for row in rows if is_json and not row[0].choices):
            scores = [field_scores(problem.answer or "", self.checker_for(problem).extract(text)) for text in texts]
            for name in scores[0]:
                shares.setdefault(name, []).append(fmean(score[name] for score in scores))
        fields = {f"field/{name}": fraction(shares[name]) for name in sorted(shares) if len(shares) <= MAX_FIELDS}
        return {"partial_credit": fraction(map(fmean, credits)), **fields}

    def answer(self, problem: Question, output: Output) -> dict[str, Any]:
        text = output["outputs"][0]
        answer: str | None = text
        if self.settings.uses_checker:
            answer = self.checker_for(problem).extract(self._gradable(problem, output)[0])
        shown = {name: value for name, value in output.items() if name not in KEPT_FOR_REWARDS}
        return {"answer": answer, **option_named(problem, answer), **shown}


def option_named(problem: Question, letter: str | None) -> dict[str, str | None]:
    """For a row with options, the text of the chosen one."""
    texts = dict(zip(ascii_uppercase, problem.choices, strict=False))
    return {"choice": texts.get(letter or "")} if texts else {}
