"""`--demonstrations`: a supervised stage before any method's, on conversations, rows with answers or saved outputs."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..data.folders import files_of
from ..data.problems import Reader, stream
from ..data.questions import QUESTION_FIELDS, Question
from ..data.turns import whole_conversation
from ..method import Method
from ..rows.row import Row
from ..samples import Conversation, assistant
from ..settings.fields import fill
from ..stages import WARM_START, Preference, Reinforcement, Stage, Supervised
from ..system.errors import UserError, log
from ..task import Problem, Purpose
from .saved_outputs import SavedAttempt, is_saved_output, read_attempts, right_ones
from .task import QuestionTask


@dataclass(kw_only=True)
class _ConversationRow(Problem):
    """A demonstration row that holds a whole conversation."""

    conversation: Conversation


class _HeldOutQuestions:
    """Test and validation questions, to detect leaks. The same text with another image is a different question."""

    def __init__(self, scored: Iterable[Conversation]) -> None:
        self.by_question: dict[str, list[Conversation]] = {}
        for conversation in scored:
            if words := "".join(_questions(conversation)[-1:]):
                self.by_question.setdefault(words, []).append(conversation)
        self._digest = cache(lambda picture: hashlib.sha256(picture.load().tobytes()).digest())

    def _images(self, conversation: Conversation) -> set[bytes]:
        return {self._digest(part) for message in conversation for part in message.parts if not isinstance(part, str)}

    def leaked_by(self, shown: Conversation) -> bool:
        alike = (held_out for words in _questions(shown) for held_out in self.by_question.get(words, ()))
        return any(self._images(held_out) <= self._images(shown) for held_out in alike)


def _questions(conversation: Conversation) -> list[str]:
    return [" ".join(message.text.split()) for message in conversation if message.role == "user"]


def _without_answer(problem: Question) -> str:
    return replace(problem, answer=None).identity()


class Demonstrations(Method[Any, Any]):
    """Adds a supervised stage on demonstrations to any method. They get the task's prompt template."""

    def __init__(self, inner: Method) -> None:
        super().__init__(inner)
        self.episodes = self.task.episodes if isinstance(self.task, QuestionTask) else None
        self._loaded: list[Any] = []
        """Every row of the run: for training, validation and testing."""
        self._kept: list[Conversation] | None = None

    def survey(self, problems: list[Any], purpose: Purpose) -> None:
        self._loaded += problems

    def side_files(self) -> list[Path]:
        return [file for source in self.settings.warm_start.data for file in files_of(source)]

    def stages(self, problems: list[Any]) -> list[Stage]:
        others = [stage for stage in super().stages(problems) if stage.name != WARM_START]
        settings, examples = self.settings.warm_start, self._examples(problems) if problems else []
        last = (place for place, stage in enumerate(others) if isinstance(stage, Reinforcement | Preference))
        place = 0 if settings.first else next(last, 0)

        def taught(folder: Path) -> list[Conversation]:
            """An agent's tools are known only by running it, so that is deferred until the stage starts."""
            if self.episodes and self.settings.agent and settings.like_agent:
                return self.episodes.like_agent(problems, examples)
            return examples

        return [*others[:place], Supervised(WARM_START, settings, len(examples), taught), *others[place:]]

    def _examples(self, training: list[Any]) -> list[Conversation]:
        """The demonstrations, without those that would leak a test or validation row."""
        if self._kept is None:
            trained = set() if self.task.transductive else set(map(id, training))
            scored = [problem for problem in self._loaded if id(problem) not in trained]
            held_out = _HeldOutQuestions(map(self.task.conversation, scored))
            identities = {_without_answer(problem) for problem in scored if isinstance(problem, Question)}
            every = [(row, example) for row in self._rows() for example in self._taught(row)]
            self._kept = [
                self.episodes.offered(training[0], example) if self.episodes else example
                for row, example in every
                if not held_out.leaked_by(example)
                and not (isinstance(row, SavedAttempt) and _without_answer(row.problem) in identities)
            ]
            if not self._kept:
                raise UserError("Every demonstration is of a test or validation row. Give --demonstrations others.")
            if left := len(every) - len(self._kept):
                log.info(f"{left:,} demonstrations are of test or validation rows, and are left out.")
        return self._kept

    def _rows(self) -> Iterator[Any]:
        """Rows with a whole conversation are taken as they are. Others are read like test rows, with their answers."""
        task = self.task

        def read(row: Row, purpose: Purpose) -> list[Any]:
            if row.full_chats and is_saved_output(row):
                return list(read_attempts(row, task))
            if conversation := whole_conversation(row):
                return [_ConversationRow(id=row.id, conversation=conversation)]
            if (reason := self.task.lacks("known answers")) and not isinstance(self.task, QuestionTask):
                raise row.error(f"a demonstration for {self.task.name} must be a whole conversation, since {reason}.")
            found = list(task.read(row, "eval"))
            if any(isinstance(problem, Question) and problem.answer is None for problem in found):
                raise row.error("a demonstration needs a reply or an answer. Add one.")
            return found

        fields = QUESTION_FIELDS | self.task.fields
        if self.task.lacks("known answers"):  # An environment's own `question` does not know a conversation's column.
            fields |= {"question": QUESTION_FIELDS["question"]}
        for source in self.settings.warm_start.data:
            try:
                rows = list(stream(task, [source], "train", reader=Reader(fields, read)))
            except UserError:
                if not self.settings.columns:
                    raise
                rows = list(stream(task, [source], "train", columns={}, reader=Reader(fields, read)))
            yield from (row for row in rows if not isinstance(row, SavedAttempt))
            if saved := [row for row in rows if isinstance(row, SavedAttempt)]:
                yield from right_ones(saved, source)

    def _taught(self, row: Any) -> list[Conversation]:
        if isinstance(row, SavedAttempt):
            return row.conversations
        if isinstance(row, _ConversationRow):
            if isinstance(self.task, QuestionTask):
                return [self.task.apply_template(row.conversation, skip_if=_has_template)]
            return [row.conversation]
        known = self.task.known(row)
        ending = fill(getattr(self.settings, "answer_template", None) or known.template, answer=known.answer)
        working = known.solution or ""
        reply = working if working and known.right(working) else f"{working}{ending}".strip()
        return [[*self.task.conversation(row), assistant(reply)]]


def _has_template(text: str, templated: str) -> bool:
    """Whether a message already holds everything that the prompt template would add to it."""
    return all(part.strip() in text for part in templated.split(text or "\0"))
