"""The user's reward functions, called as TRL calls them."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from numbers import Real
from types import SimpleNamespace
from typing import Any

from ..metrics import Tally
from ..settings import usercode
from ..system.errors import RunError, UserError, first_line, log
from ..task import Step
from .rewards import LOGGED, Reply, Reward

TRIED_ROWS = 8
PLACEHOLDER = "This stands for a reply."
Function = Callable[..., Any]


class FunctionReward(Reward):
    def __init__(self, name: str, function: Function, loads_a_model: bool = False) -> None:
        self.name, self.function, self.loads_a_model = name, function, loads_a_model
        self.parameters = inspect.signature(function).parameters
        self._takes_any = any(param.kind is param.VAR_KEYWORD for param in self.parameters.values())
        self._wants_messages: bool | None = None
        """Whether the function needs plain-text rows as chat messages. The first call decides it."""

    def score(self, groups: Sequence[Sequence[Reply]], step: Step) -> list[float | None]:
        replies = [reply for group in groups for reply in group]
        self._check_arguments(replies)
        try:
            return self._values(replies, step)
        except _Raised as raised:
            first = raised.error
        if self._wants_messages is None and self._reads_messages(first, replies[0]):
            self._wants_messages = True
            with suppress(_Raised):
                return self._values(replies, step)
            self._wants_messages = None
        values = []
        for group in groups:
            try:
                values += self._values(group, step)
            except _Raised as raised:
                raise RunError(
                    f"The reward {self.name} failed on the row with id {group[0].problem.id}. Correct it.\n"
                    f"{usercode.user_traceback(raised.error)}"
                ) from raised.error
        step.tally.add(f"reward_retries/{self.name}", 1, None)
        log.warning(f"The reward {self.name} failed ({first_line(first)}), and then worked one row at a time.")
        return values

    def try_on(self, replies: Sequence[Reply], more: Sequence[str], call: bool) -> None:
        self._check_arguments(replies, more)
        if call and not self.loads_a_model and not (more and (self._takes_any or self.parameters.keys() & {*more})):
            spread = replies[:: -(-len(replies) // TRIED_ROWS)]
            try:
                self.score([[reply, reply] for reply in spread], Step())
            except RunError as error:
                raise UserError(f"{error}\nIt was tried with the reply '{PLACEHOLDER}'") from error

    def _check_arguments(self, replies: Sequence[Reply], more: Sequence[str] = ()) -> None:
        given = [*self._arguments([], replies, Step()), *more]
        needed = [
            name
            for name, param in self.parameters.items()
            if param.default is param.empty and param.kind not in (param.VAR_KEYWORD, param.VAR_POSITIONAL)
        ]
        if missing := [name for name in needed if name not in given]:
            raise UserError(
                f"The reward {self.name} takes {', '.join(missing)}, which no column of the rows gives. It is called "
                f"as in TRL, with a list for each of: {', '.join(given)}. Rename the argument or the column."
                f"{self._defined()}"
            )

    def _reads_messages(self, error: BaseException, reply: Reply) -> bool:
        """Whether it looks up a key in the text, as `completion[0]["content"]` does."""
        if isinstance(error, IndexError):  # An empty reply has no first item.
            try:
                self._values([replace(reply, text=PLACEHOLDER)], Step())
            except _Raised as raised:
                error = raised.error
        signs = ("string indices must be integers", "'str' object has no attribute 'get'")
        return isinstance(reply.prompt, str) and str(error).startswith(signs)

    def _arguments(self, replies: Sequence[Reply], named: Sequence[Reply], step: Step) -> dict[str, Any]:
        """The function's keyword arguments, with every column of `named`. All are copies, which it may modify."""
        columns = dict.fromkeys(name for reply in named for name in reply.columns if name != "prompt")
        extras = dict.fromkeys(name for reply in named for name in reply.extras)
        pairs = [
            reply.as_messages()
            if self._wants_messages or reply.messages or not isinstance(reply.prompt, str)
            else (reply.prompt, reply.text)
            for reply in replies
        ]
        return {name: [deepcopy(reply.columns.get(name)) for reply in replies] for name in columns} | {
            "prompts": [deepcopy(prompt) for prompt, _ in pairs],
            "completions": [deepcopy(completion) for _, completion in pairs],
            "completion_ids": [reply.ids and list(reply.ids) for reply in replies],
            **{name: [reply.extras.get(name) for reply in replies] for name in extras},
            "trainer_state": SimpleNamespace(global_step=step.number, max_steps=step.total),
            "log_metric": lambda name, value: _log_metric(step.tally, name, value),
            "log_extra": lambda column, values: None,
        }

    def _values(self, replies: Sequence[Reply], step: Step) -> list[float | None]:
        trial = replace(step, tally=Tally())  # Merged only if the call succeeds.
        arguments = self._arguments(replies, replies, trial)
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        try:
            result = self.function(**arguments)
            if inspect.isawaitable(result):
                result = asyncio.run_coroutine_threadsafe(_awaited(result), usercode.event_loop()).result()
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise _Raised(error) from None
        step.tally.merge(trial.tally)
        if self._wants_messages is None:
            self._wants_messages = False
        return self._numbers(result, replies)

    def _numbers(self, result: Any, replies: Sequence[Reply]) -> list[float | None]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(replies):
            got = f"{len(values):,} values" if isinstance(values, list | tuple) else repr(values)[:80]
            raise RunError(
                f"The reward {self.name} returned {got} for {len(replies):,} completions, the first from the row with "
                f"id {replies[0].problem.id}. Return a list with one number for each.{self._defined()}"
            )
        numbers = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        for reply, value in zip(replies, numbers, strict=True):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise RunError(
                    f"The reward {self.name} returned {repr(value)[:80]} for the row with id {reply.problem.id}. "
                    f"Return a finite number, or None for a completion that it cannot score.{self._defined()}"
                )
        return [None if value is None else float(value) for value in numbers]

    def _defined(self) -> str:
        code = getattr(self.function, "__code__", None)
        return f'\n  File "{code.co_filename}", line {code.co_firstlineno}, in {code.co_name}' if code else ""


class _Raised(Exception):
    """Wraps an exception from the user's function, to tell it from this package's errors."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _log_metric(tally: Tally, name: object, value: float) -> None:
    if math.isfinite(value):
        tally.add(f"{LOGGED}{name}", value)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
