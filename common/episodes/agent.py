"""Running the user's agent against a local OpenAI-compatible endpoint. Each episode has its own API key."""

import asyncio
import copy
import inspect
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..endpoint.fields import Refusal, check_fields
from ..endpoint.reply_format import ReplyFormat
from ..endpoint.requests import Answer, Asked, shown
from ..model_interface import Chat
from ..samples import DEFAULT_POLICY, Conversation, Message, assistant
from ..settings import usercode
from ..system.errors import RunError, UserError, first_line
from .batcher import RequestBatcher, in_thread
from .episode import Call, Episode, OutOfRoom
from .limits import TICK_SECONDS, Work
from .returns import WatchedRow
from .tools import UNKNOWN, name_of
from .watchdog import watchdog

Agent = Callable[[dict[str, Any], str, str], Any]
MAX_REFUSALS = 8
"""After this many rejected requests in a row, the agent is treated as stuck."""


def load_agent(spec: str) -> Agent:
    found = usercode.load(spec, "--agent")
    try:
        inspect.signature(found).bind({}, "", "")
    except TypeError as error:
        raise UserError(f"--agent {spec} cannot be called as run(row, base_url, api_key): {error}.") from error
    return found


def answer_of(asked: Asked, pending: Future[Call], reply_format: ReplyFormat | None, chat: Chat) -> Future[Answer]:
    """Convert a pending model call into the endpoint's response, or into an HTTP error."""
    answer: Future[Answer] = Future()
    answer.set_running_or_notify_cancel()

    def deliver(_: Future[Call]) -> None:
        try:
            call = pending.result()
        except Refusal as error:
            answer.set_exception(error)
        except (Exception, CancelledError) as error:
            code = "context_length_exceeded" if isinstance(error, OutOfRoom) else "invalid_request"
            answer.set_exception(Refusal(f"No reply: {first_line(error)}.", code=code))
        else:
            call.reply = shown(call.reply, asked.stop, reply_format, chat)
            # Clients of the Responses API raise on an incomplete reply, and the limit was training's, not theirs.
            truncated = call.closed.truncated and not asked.uses_responses
            answer.set_result(Answer(call.reply, truncated, len(call.prompt.ids), len(call.closed.ids)))

    pending.add_done_callback(deliver)
    return answer


@dataclass
class _AgentSession:
    episode: Episode
    worded: Callable[[Conversation], Conversation]
    calls: list[Future[Answer]] = field(default_factory=list)
    active: float = field(default_factory=time.monotonic)
    refusals: int = 0

    def answered(self, answer: Future[Answer]) -> None:
        """Only a successful call resets the agent's idle timer."""
        if answer.exception():
            self.refusals += 1
        else:
            self.active, self.refusals = time.monotonic(), 0

    def is_stuck(self, seconds: float) -> bool:
        idle = all(call.done() for call in self.calls) and time.monotonic() - self.active > seconds
        return idle or self.refusals >= MAX_REFUSALS


def _work(agent: Agent, row: dict[str, Any], url: str, key: str) -> Work:
    def run() -> Any:
        result = agent(row, url, key)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    return Work(run)


def record_requests(agent: Agent, row: Mapping[str, Any], turns: int, seconds: float) -> list[Conversation]:
    """Record the agent's requests for a row, giving empty replies. Stops at the first request that has tools."""
    from .server import application, listening

    sent: list[Conversation] = []
    key, enough = secrets.token_urlsafe(24), Future[None]()

    def answer(asked: Asked) -> Future[Answer]:
        if not enough.done():
            sent.append(asked.conversation)
            if asked.conversation[0].tools or len(sent) == turns:
                enough.set_result(None)
        if enough.done():
            raise Refusal("The episode is over.", 401, "invalid_api_key")
        (reply := Future[Answer]()).set_result(Answer(assistant("")))
        return reply

    with (
        listening(application(answer, lambda given, host: given == key, [DEFAULT_POLICY])) as url,
        watchdog.watching(f"The agent {name_of(agent)}", seconds),
    ):
        outcome = in_thread(work := _work(agent, copy.deepcopy(dict(row)), url, key))
        wait([outcome, enough], seconds, FIRST_COMPLETED)
        if not wait([outcome], 1).done:
            work.interrupt()
    return sent


class Agents:
    """Runs episodes with the user's agent. With several policies, each request's `model` field selects one."""

    def __init__(
        self,
        agent: Agent,
        batcher: RequestBatcher,
        seconds: float,
        policies: Sequence[str] = (DEFAULT_POLICY,),
        honours_formats: bool = True,
    ) -> None:
        self.agent, self.batcher, self.seconds, self.policies = agent, batcher, seconds, policies
        self.honours_formats = honours_formats
        self._sessions: dict[str, _AgentSession] = {}
        self._url = ""

    @contextmanager
    def serving(self) -> Iterator[None]:
        from .server import application, listening

        with listening(application(self._answer, lambda key, host: key in self._sessions, self.policies)) as self._url:
            yield

    def _answer(self, asked: Asked) -> Future[Answer]:
        if (session := self._sessions.get(asked.key)) is None:
            raise Refusal("The episode is over.", 401, "invalid_api_key")
        policy = self.policies[0] if len(self.policies) == 1 else asked.model
        if policy not in self.policies:
            raise Refusal(f"The model must be one of: {', '.join(self.policies)}.", 404, "model_not_found")
        conversation, reply_format = session.worded(asked.conversation), None
        if self.honours_formats:
            check_fields(asked.body)
            reply_format = ReplyFormat.of(asked.body, conversation)
        pending = self.batcher.ask(session.episode, conversation, policy, asked.model, asked.stop, None, reply_format)
        answer = answer_of(asked, pending, reply_format, self.batcher.sampler.chat)
        session.calls.append(answer)
        answer.add_done_callback(session.answered)
        return answer

    def play(self, episode: Episode, row: Mapping[str, Any], worded: Callable[[Conversation], Conversation]) -> None:
        """Run one episode. `worded` applies the task's prompt template to each request."""
        key, watched = secrets.token_urlsafe(24), WatchedRow(copy.deepcopy(dict(row)))
        session = self._sessions[key] = _AgentSession(episode, worded)
        with watchdog.watching(f"The agent {name_of(self.agent)}", self.seconds):
            outcome = in_thread(work := _work(self.agent, watched, self._url, key))
            while not (ended := wait([outcome], 4 * TICK_SECONDS).done) and not session.is_stuck(self.seconds):
                pass
            work.interrupt()
        del self._sessions[key]
        _transcribe(episode)
        episode.read_answer = watched.answer_read
        if ended and not outcome.exception():
            _take_result(episode, outcome.result())
        elif episode.ran_out_of and episode.calls:
            episode.leave_unfinished()
        elif ended:
            episode.fail(outcome.exception() or "")
        elif session.refusals:
            episode.fail(f"The agent kept sending a request that is refused. {session.calls[-1].exception()}")
        else:
            episode.fail(f"The agent did nothing for {self.seconds:g} seconds. Raise agent_seconds.")


def _take_result(episode: Episode, result: Any) -> None:
    if not (result is None or isinstance(result, str) or hasattr(result, "__float__")):
        raise RunError(f"The agent returned {repr(result)[:80]}. Return its reward, or its final answer as text.")
    if not episode.calls:
        episode.fail("The agent never asked the model. Give its client the base_url and the api_key.")
        return
    episode.returned = result if result is None or isinstance(result, str | bool) else float(result)
    episode.answer = result if isinstance(result, str) else episode.calls[-1].reply.text


def _transcribe(episode: Episode) -> None:
    """Rebuild the transcript from the model calls, since the agent runs its tools out of our sight."""
    for number, call in enumerate(episode.calls):
        replied = [place for place, message in enumerate(call.conversation) if message.role == "assistant"]
        new: list[Message] = call.conversation[replied[-1] + 1 if replied else 0 :] if number else []
        named = {"name": call.role} if len({other.role for other in episode.calls}) > 1 else {}
        episode.transcript += [*(message.as_dict() for message in new), call.reply.as_dict() | named]
        offered = "".join(call.conversation[0].tools)
        episode.tool_calls.update(
            tool.name if f'"name": "{tool.name}"' in offered else UNKNOWN for tool in call.reply.calls
        )
