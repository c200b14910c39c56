"""Questions: a tool agent computes an answer and a reasoner derives one, until they agree or a judge has chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ....common.data.questions import QUESTION_FIELDS, Question
from ....common.grading.answers import after_thinking, final_answer
from ....common.grading.checkers import Checker, MathChecker
from ....common.grammar import Grammar
from ....common.grpo.config import QuestionSettings, around
from ....common.grpo.task import QuestionTask
from ....common.rows.row import Row
from ....common.samples import Conversation
from ..config import AtgrpoSettings
from .base import REVISE, Environment, Reward, Task, kind_of, last_line, numbered, program_in
from .printed import as_latex

PROGRAM = "Write a Python program, in a ```python block, that prints {} and nothing else."
BOXED = "Reason step by step, then give the final answer in \\boxed{}."
DISAGREED = "Earlier attempts did not agree. Look for the mistake."
JUDGE = "Others have tried this. Check their attempts, and settle on the right answer."


class _Questions(QuestionTask[QuestionSettings]):
    """Plain GRPO's task reads rows, writes prompts and checks answers, so a team takes its files and checkers."""

    transductive = False

    def __init__(self, settings: AtgrpoSettings) -> None:
        self.settings = QuestionSettings(
            checker=settings.checker,
            labels=settings.labels,
            answer_format=settings.answer_format,
            constrain=settings.constrain,
            reply_schema=settings.reply_schema,
            language="",
        )


@dataclass
class Discussion:
    task: Task
    answers: dict[str, str | None] = field(default_factory=dict)
    previous: str | None = None
    """The team's answer a turn ago."""
    builds: bool = False
    """Whether the latest program was Python at all."""
    earlier: list[str] = field(default_factory=list)
    current: list[str] = field(default_factory=list)
    """Only a judge sees these before the turn ends, so that agreement is between independent answers."""


class Mathematics(Environment):
    roles = ("tool", "reasoner")
    fields = {**QUESTION_FIELDS, "id": ()}
    secret = ("answer", "other_answers")
    solo_turns = 1

    def __init__(self, settings: AtgrpoSettings) -> None:
        super().__init__(settings)
        self.questions = _Questions(settings)
        self.checker({"question": ""})  # Load a custom checker now, so that its errors show early.
        self.programs = settings.checker == "math" if settings.programs is None else settings.programs
        self.runs_code = settings.helped and self.programs

    def panel(self, agents: int) -> tuple[str, ...]:
        return (*numbered("tool", (agents - 1) // 2), *numbered("reasoner", agents // 2), "judge")

    def checker(self, task: Task) -> Checker:
        return self.questions.checker_for(Question(id="", **task))

    def read(self, row: Row, labelled: bool) -> Task:
        (asked,) = self.questions.read(row, "train" if labelled else "predict")
        if asked.images:
            raise row.error("it has an image, and a team reads text only. Remove the row.")
        if asked.tools or asked.after_question:
            raise row.error("it has tools or a begun reply, which these roles cannot use. Remove them, or use --tools.")
        task = {name: getattr(asked, name) for name in ("question", "history", "choices", "answer", "other_answers")}
        return {name: value for name, value in task.items() if value}

    def survey(self, tasks: Sequence[Task], training: bool) -> None:
        self.questions.survey([Question(id="", **task) for task in tasks], "train" if training else "eval")
        self.settings.labels = self.questions.settings.labels
        self.settings.reply_schema = self.questions.settings.reply_schema

    def start(self, task: Task) -> Discussion:
        return Discussion(task)

    def _asked(self, task: Task, request: str = "") -> Conversation:
        wording = around("" if "choices" in task else self.settings.checker, "{request}")
        return self.questions.reworded(Question(id="", **task), wording, request=request)

    def opening(self, state: Discussion) -> Conversation:
        return self._asked(state.task)[:-1]

    def prompt(self, state: Discussion, role: str) -> str:
        history = self.history(state.current if role == "judge" else state.earlier, max(2, len(self.roles) - 1))
        introduction = JUDGE if role == "judge" else DISAGREED if self.settings.team else REVISE
        earlier = f"{introduction}{history}\n\n" if history else ""
        return self._asked(state.task, earlier + self._request(state.task, role))[-1].text.rstrip()

    def grammar(self, state: Discussion, role: str) -> Grammar | None:
        return None if self._writes_program(role) else self.questions.grammar(Question(id="", **state.task))

    def _writes_program(self, role: str) -> bool:
        return self.programs and kind_of(role) == "tool"

    def _request(self, task: Task, role: str) -> str:
        checker = self.checker(task)
        if not self._writes_program(role):
            return BOXED if isinstance(checker, MathChecker) else checker.instruction
        if isinstance(checker, MathChecker):
            return PROGRAM.format("the final answer")
        return f"{checker.instruction}\n{PROGRAM.format('that reply')}".lstrip()

    def act(self, state: Discussion, role: str, reply: str) -> bool:
        if self._writes_program(role):
            answer = self._run(state, program_in(reply) or "")
        else:
            answer = self.checker(state.task).extract(reply)
            state.current.append(f"Reasoning: {after_thinking(reply).strip()}")
        state.answers[role] = answer
        return answer is not None

    def _run(self, state: Discussion, program: str) -> str | None:
        run, checker = self.sandbox.run(program), self.checker(state.task)
        printed = run.stdout.strip() if run.ok else ""
        if isinstance(checker, MathChecker):
            printed = last_line(printed)
            answer = as_latex(final_answer(printed) or printed) or None
        else:
            answer = checker.extract(printed) if printed else None
        state.builds = bool(program) and not run.failure.startswith(("SyntaxError", "IndentationError", "TabError"))
        outcome = f"It printed: {printed}" if run.ok else f"It failed: {run.failure}"
        state.current.append(f"Program:\n```python\n{program}\n```\n{outcome}")
        return answer

    def adopt(self, state: Discussion, role: str) -> None:
        state.answers[self.roles[-1]] = state.answers[role]

    def done(self, state: Discussion) -> bool:
        """A judge's answer is final. Otherwise it must match the tool agent's, or when alone the previous one."""
        answer, second = self.result(state), state.answers.get("tool") if self.settings.team else state.previous
        state.earlier, state.current, state.previous = state.earlier + state.current, [], answer
        if self.settings.agents and self.settings.team:
            return answer is not None
        return second is not None and self.success(answer, state.task | {"answer": second})

    def result(self, state: Discussion) -> str | None:
        return state.answers.get(self.roles[-1])

    def success(self, result: str | None, task: Task) -> bool:
        golds = [task["answer"], *task.get("other_answers", ())]
        return result is not None and any(self.checker(task).equal(gold, result) for gold in golds)

    def reward(self, state: Discussion, role: str, task: Task) -> Reward:
        answered, correct = state.answers[role] is not None, self.success(state.answers[role], task)
        program = self._writes_program(role)
        if self.settings.format_credit:
            local = 0.1 * (state.builds if program else answered) + 0.1 * answered + 0.8 * correct
        else:
            local = -1.0 if program and not answered else float(correct)
        return Reward(float(self.success(self.result(state), task)), local)
