"""`serve`: a run behind the OpenAI-compatible endpoint.

Each request is answered on a thread of its own, as `predict` answers one row. Their model calls meet in one scheduler.
"""

import ctypes
import hmac
import ipaddress
import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from ..endpoint.fields import Refusal, check_fields, unsupported
from ..endpoint.reply_format import ReplyFormat
from ..endpoint.requests import MOST_PIXELS, Answer, Asked, image_header, shown
from ..episodes.batcher import in_thread, main_thread
from ..episodes.server import application, listening
from ..grammar import Grammar
from ..grpo.task import QuestionTask
from ..harness import Harness
from ..recipe import Recipe
from ..rows.row import Row, Schema
from ..samples import DEFAULT_POLICY, Conversation, Message, Prompt, Sample, assistant
from ..sampling.generation import Engine, Sampler, Sampling
from ..sampling.scheduler import EngineClient, Scheduler
from ..system.errors import UserError, first_line, log
from ..system.seeds import derive
from ..task import Task
from .served_reply import ServedReply

KEY_VARIABLE = "GRPO_RECIPES_API_KEY"
REQUESTS_PER_ROW = 4
"""Times `sample_rows`, the most requests that are worked on at once."""


class _Options(BaseModel):
    """What a request may change of the run's evaluation settings."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    row: dict[str, Any] = {}

    @property
    def token_limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens or 2**31


@dataclass
class _Job:
    """A request that has been checked."""

    asked: Asked
    options: _Options
    reply_format: ReplyFormat | None
    conversation: Conversation
    problem: Any = None
    """None where one model call on `conversation` answers it."""
    policy: str = DEFAULT_POLICY
    grammar: Grammar | None = None
    """That of `reply_format`."""
    reply: ServedReply | None = None
    """None where the answer is made from several model calls, and so is known only at the end."""


class _RequestSampler(Sampler):
    """The grammar that the request asks for takes the place of the task's."""

    grammar: Grammar | None = None

    def sample(
        self,
        prompts: Sequence[Prompt],
        n: int = 1,
        policy: str = DEFAULT_POLICY,
        seeds: Sequence[int] = (),
        grammars: Sequence[Grammar | None] = (),
        **changes: Any,
    ) -> list[list[Sample]]:
        grammars = [self.grammar] * len(prompts) if self.grammar else grammars
        return super().sample(prompts, n, policy, seeds, grammars, **changes)


def _failed(reason: object) -> Refusal:
    log.warning(f"A request failed: {reason}")
    return Refusal("The request failed. The server's log says why.", 500, "failed")


def _end_worker_threads() -> None:
    """End the OpenMP workers of this thread, which loaded the model. The decoding thread starts others.

    With more workers than cores, GCC's OpenMP has them sleep between kernels, and a step has hundreds of kernels.
    """
    with suppress(AttributeError, OSError, TypeError):  # Some builds of torch have no OpenMP, or an old one.
        ctypes.CDLL(None).omp_pause_resource_all(1)


def _pixels(value: Any) -> Iterator[int]:
    """The pixel count of each image in a request, read from its header. A row's cell may hold JSON as text."""
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _pixels(inner)
    elif isinstance(value, str) and "data:" in value:
        with suppress(OSError, ValueError, RecursionError):  # It is only text.
            if (text := value.strip()).startswith("data:"):
                yield math.prod(image_header(text).size)
            else:
                yield from _pixels(json.loads(text))


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def guard(host: str) -> Callable[[str, str], bool]:
    """The server's access check. Without an API key the Host header must be loopback, which blocks web pages."""
    if key := os.environ.get(KEY_VARIABLE, "").strip():
        return lambda given, _: hmac.compare_digest(given.encode(), key.encode())
    if not is_loopback(host):
        raise UserError(f"Others can reach --host {host}, so it needs a key. Export one as {KEY_VARIABLE}.")
    return lambda _, addressed: is_loopback(addressed)


class Service:
    """Answers requests with a recipe. It sets `eval.samples` to 1, so that each request gets one reply."""

    def __init__(self, recipe: Recipe, engine: Engine, chat: Any) -> None:
        recipe.settings.eval = recipe.settings.eval.model_copy(update={"samples": 1})
        self.recipe, self.engine, self.chat = recipe, engine, chat
        self.episodes = recipe.task.episodes if isinstance(recipe.task, QuestionTask) else None
        self.usual = Sampling.for_evaluation(recipe.settings)
        self.scheduler = Scheduler(engine, recipe.settings.sample_rows)
        self._places = threading.Semaphore(REQUESTS_PER_ROW * recipe.settings.sample_rows)
        self._preparing, self._numbers = threading.Lock(), count()
        if self.episodes and not self.episodes.settings.agent:
            chat.use_tools()  # It may change the template, which must not happen while another thread reads it.

    def run(self, name: str, host: str, port: int, announce: Callable[[str], None]) -> None:
        """Serve until `stop` is called or a signal arrives. This thread runs the tools that are bound to it."""
        policies, roles = list(self.recipe.method.policies()), self.recipe.task.roles()
        app = application(self._submit, guard(host), policies if policies[1:] and not roles else [name, *roles])
        with self.engine.session(), listening(app, host, port, keep_alive=True) as url:
            self.engine.warm_up()
            _end_worker_threads()
            decoding = in_thread(self.scheduler.run)
            try:
                main_thread.serve(decoding, started=lambda: announce(url))
            finally:
                self.stop()
                wait([decoding])
            decoding.result()

    def stop(self) -> None:
        self.scheduler.stop()

    def _submit(self, asked: Asked) -> Future[Answer]:
        """The future is cancelled when its client leaves."""
        answer, number = Future[Answer](), next(self._numbers)

        def work() -> None:
            with self._places, suppress(InvalidStateError):
                try:
                    answer.set_result(self._answer(self._checked(asked), number, lambda: not answer.cancelled()))
                except CancelledError:
                    answer.set_exception(Refusal("The server is stopping.", 503, "unavailable"))
                except Exception as error:
                    if not answer.cancelled():
                        answer.set_exception(error if isinstance(error, Refusal) else _failed(error))

        in_thread(work)
        return answer

    def _answer(self, job: _Job, number: int, is_wanted: Callable[[], bool]) -> Answer:
        if not is_wanted():
            raise CancelledError
        asked, options, usual = job.asked, job.options, self.usual
        sampling = replace(
            usual,
            temperature=usual.temperature if options.temperature is None else options.temperature,
            top_p=options.top_p or usual.top_p,
            top_k=max(options.top_k or 0, 0),
            max_new_tokens=min(options.token_limit, usual.max_new_tokens),
            stop=asked.stop if job.reply else (),
            top_logprobs=options.top_logprobs or 0,
        )
        client = EngineClient(self.scheduler, is_wanted, job.reply.stream if job.reply and asked.send else None)
        seed = derive(self.recipe.settings.seed, number) if options.seed is None else derive(options.seed)
        sampler = _RequestSampler(client, self.chat, sampling, derive(seed, asked.choice))
        sampler.grammar = job.grammar
        message, truncated, added = self._reply(job, sampler)
        return Answer(
            shown(message, asked.stop, job.reply_format, self.chat),
            truncated,
            sum(len(request.prompt.ids) for request, _ in client.calls),
            sum(len(completion.ids) for _, completion in client.calls) + added,
            job.reply.logprobs(client.calls[-1][1]) if job.reply else None,
        )

    def _reply(self, job: _Job, sampler: Sampler) -> tuple[Message, bool, int]:
        """The reply, whether it is cut off, and how many tokens were added to complete its format."""
        if job.problem is None:
            ((sample,),) = sampler.sample([self.chat.prompt(job.conversation)], 1, job.policy)
        elif self.episodes:  # Tools have side effects, so an episode is played exactly once.
            changed = job.conversation != self.recipe.task.conversation(job.problem)
            ((episode,),) = self.episodes.play([job.problem], sampler, 1, [job.conversation] * changed)
            if episode.error:
                raise _failed(episode.error)
            if not ((sample := episode.calls[-1].sample).truncated and episode.answer):
                return assistant(episode.answer), sample.truncated, 0
        else:
            (output,) = self.recipe.harness.solve([job.problem], sampler)
            truncated = bool(next(iter(output.get("truncated") or ()), False))
            return assistant(self.recipe.task.response(job.problem, output)), truncated, 0
        may_close = job.options.token_limit > self.usual.max_new_tokens  # The client's limit is a hard one.
        closed = job.reply_format.closed(sample, sampler) if job.reply_format and may_close else sample
        tools = job.asked.conversation[0].tools
        message = self.chat.message(closed, tools) if tools else assistant(closed.text)
        return message, closed.truncated, len(closed.ids) - len(sample.ids)

    def _checked(self, asked: Asked) -> _Job:
        try:
            with self._preparing:
                job = self._job(asked)
                self._check_length(job)
                self._watch(job)
        except Exception as error:  # A chat template may refuse any conversation.
            raise (error if isinstance(error, Refusal) else Refusal(first_line(error))) from None
        return job

    def _job(self, asked: Asked) -> _Job:
        task, conversation = self.recipe.task, asked.conversation
        same_template = asked.body.get("chat_template_kwargs") == self.chat.template_kwargs
        check_fields(asked.body, ["logprobs", "top_logprobs", *["chat_template_kwargs"] * same_template])
        try:
            options = _Options.model_validate(asked.body)
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal("{loc[0]}: {msg}.".format(**first), param=str(first["loc"][0])) from error
        self._check_images(asked)
        job = _Job(asked, options, reply_format := ReplyFormat.of(asked.body, conversation), conversation)
        if asked.model in task.roles():
            job.policy, job.conversation = task.roles()[asked.model], task.role_conversation(asked.model, conversation)
        elif asked.body.get("tools") or (self.episodes and self.episodes.settings.agent):
            job.policy, job.conversation = self._policy(asked), self._worded(conversation, options.row)
        else:
            opening = conversation[-1:] if conversation[-1].role == "assistant" and not conversation[-1].calls else []
            job.problem = self._read(asked.body["messages"][: len(conversation) - len(opening)], options.row)
            job.conversation = [*task.conversation(job.problem), *opening]
            if reply_format and self.episodes and not reply_format.tools:
                tools = self.episodes.offered(job.problem, job.conversation)[0].tools
                job.reply_format = replace(reply_format, tools=tools)
            elif (reply_format or opening) and not self.episodes:
                job.problem, job.policy = None, self._policy(asked)
        if job.reply_format:
            job.grammar = job.reply_format.grammar(self.chat)
            job.conversation = job.reply_format.shown_in(job.conversation)
        return job

    def _policy(self, asked: Asked) -> str:
        policies = list(self.recipe.method.policies())
        if policies[1:] and asked.model not in policies:
            raise Refusal(f"The model must be one of: {', '.join(policies)}.", 404, "model_not_found")
        return asked.model if policies[1:] else policies[0]

    def _check_length(self, job: _Job) -> None:
        recipe = self.recipe
        limit = min(recipe.settings.max_prompt_tokens, (self.chat.positions or 2**31) - recipe.task.generated_tokens())
        others = [] if job.problem is None else recipe.all_contexts(job.problem, "predict")
        for context in (job.conversation, *(other for other in others if other != job.conversation)):
            if self.chat.overflows(context, limit) or len(self.chat.prompt(context).ids) > limit:
                told = f"The prompt is too long: this server takes {limit:,} tokens (max_prompt_tokens)."
                raise Refusal(told, code="context_length_exceeded")

    def _watch(self, job: _Job) -> None:
        """Where the answer is the text of one model call, follow its tokens."""
        task, options = type(self.recipe.task), job.options
        draws_once = type(self.recipe.harness).draw is Harness.draw and all(
            getattr(task, hook) is getattr(Task, hook) for hook in ("draw", "solve", "response")
        )
        with_logprobs = bool(options.logprobs or options.top_logprobs)
        if options.top_logprobs and not self.engine.gives_top_logprobs:
            raise unsupported("top_logprobs", "needs a server with --set engine=local")
        if job.problem is None or draws_once:
            prompt = self.chat.prompt(job.conversation)
            job.reply = ServedReply(self.chat, job.asked, job.reply_format, prompt, with_logprobs)
        elif with_logprobs:
            raise unsupported("logprobs", "cannot be given, since this run makes its answer from several model calls")

    def _check_images(self, asked: Asked) -> None:
        """Refuse unsupported or oversized images before any is decoded."""
        total = 0
        for pixels in _pixels([asked.body["messages"], asked.body.get("row")]):
            if not self.chat.sees_images:
                raise Refusal("The request has images, but the model reads text only.")
            if (total := total + pixels) > MOST_PIXELS:
                raise Refusal(f"The images have over {MOST_PIXELS:,} pixels in all.", 413, "request_too_large")

    def _read(self, messages: list[dict[str, Any]], columns: dict[str, Any]) -> Any:
        """The request as a row that `predict` reads."""
        task = self.recipe.task
        row = Row(task.request_cells(messages) | columns, "The request", "its row", Schema(task.fields))
        problem = next(iter(task.read(row, "predict")))
        if not all(image.startswith("data:") for image in problem.record().get("images", ())):
            raise Refusal("Images must be data: URLs.")
        if self.recipe.settings.constrain is None:
            task.settle_confinement([problem])
        return problem

    def _worded(self, conversation: Conversation, columns: dict[str, Any]) -> Conversation:
        if self.episodes and self.episodes.settings.agent:
            return self.episodes.agent_wording(conversation, {name: str(cell) for name, cell in columns.items()})
        task = self.recipe.task
        return task.apply_template(conversation, position=-1) if isinstance(task, QuestionTask) else conversation
