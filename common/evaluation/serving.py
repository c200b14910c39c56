"""`serve`: a run behind the OpenAI-compatible endpoint. Requests that arrive together are answered in one batch."""

import hmac
import ipaddress
import json
import math
import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from ..episodes.config import EpisodeSettings
from ..episodes.server import application, listening
from ..episodes.wire import MOST_PIXELS, Answer, Asked, Refusal, image_header, shown
from ..grpo.task import QuestionTask
from ..recipe import Recipe
from ..rows.row import Row, Schema
from ..samples import Conversation, assistant
from ..sampling.generation import Completion, Engine, Request, Sampler, Sampling
from ..system.errors import RunError, UserError, first_line, log
from ..system.seeds import derive

KEY_VARIABLE = "GRPO_RECIPES_API_KEY"
GATHER_SECONDS = 0.02
"""How long a batch waits for one more request."""


class _Options(BaseModel):
    """What a request may change of the run's evaluation settings."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    row: dict[str, Any] = {}


@dataclass(eq=False)
class _Job:
    asked: Asked
    answer: Future[Answer] = field(default_factory=Future)
    problem: Any = None
    """None where the client runs the tools, so that one model call answers it."""
    conversation: Conversation = field(default_factory=list)
    tokens: int = 0

    def settle(self, outcome: Answer | Refusal) -> None:
        """Complete the request's future, unless the client has disconnected and so cancelled it."""
        with suppress(InvalidStateError):
            if isinstance(outcome, Refusal):
                self.answer.set_exception(outcome)
            else:
                self.answer.set_result(replace(outcome, message=shown(outcome.message, self.asked.stop)))


class _WhileWanted(Engine):
    """An engine that stops generating for a batch once all of its clients have disconnected."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.exact = engine, engine.exact
        self.batch: list[_Job] = []

    def generate(self, requests: list[Request], sampling: Sampling, policy: str) -> list[Completion]:
        self._check()
        completions = self.engine.generate(requests, sampling, policy)
        self._check()  # Before any tool that they call is run.
        return completions

    def _check(self) -> None:
        if all(job.answer.cancelled() for job in self.batch):
            raise CancelledError


def _failed(reason: object) -> Refusal:
    log.warning(f"A request failed: {reason}")
    return Refusal("The request failed. The server's log says why.", 500, "failed")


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
        self._wanted = _WhileWanted(engine)
        self.sampler = Sampler(self._wanted, chat, self.usual, derive(recipe.settings.seed, "evaluation", 0))
        self.inbox: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    def run(self, name: str, host: str, port: int, announce: Callable[[str], None]) -> None:
        """Serve until `stop` is called or a signal arrives."""
        policies = list(self.recipe.method.policies())
        app = application(self._submit, guard(host), policies if policies[1:] else [name])
        with self.engine.session(), listening(app, host, port) as url:
            announce(url)
            while job := self.inbox.get():
                jobs: list[_Job | None] = [job]
                with suppress(queue.Empty):
                    while jobs[-1] and len(jobs) < self.recipe.settings.sample_rows:
                        jobs.append(self.inbox.get(timeout=GATHER_SECONDS))
                self._answer([job for job in jobs if job and not job.answer.cancelled()])
                if jobs[-1] is None:
                    break

    def stop(self) -> None:
        self.inbox.put(None)

    def _submit(self, asked: Asked) -> Future[Answer]:
        self.inbox.put(job := _Job(asked))
        return job.answer

    def _answer(self, jobs: list[_Job]) -> None:
        batches: dict[tuple[Sampling, str | None], list[_Job]] = {}
        for job in jobs:
            try:
                batches.setdefault(self._prepare(job), []).append(job)
            except Exception as error:  # A chat template may refuse any conversation.
                job.settle(error if isinstance(error, Refusal) else Refusal(first_line(error)))
        for (self.sampler.sampling, policy), batch in batches.items():
            self._settle(batch, policy)

    def _settle(self, batch: list[_Job], policy: str | None) -> None:
        """Answer a batch. If it fails, retry request by request, so that one bad request cannot fail the others."""
        self._wanted.batch = batch = [job for job in batch if not job.answer.cancelled()]
        if not batch:
            return
        try:
            answers = self._solved(batch) if policy is None else self._called(batch, policy)
        except (RunError, UserError, CancelledError) as error:
            if all(job.answer.cancelled() for job in batch):
                return
            if len(batch) == 1:
                batch[0].settle(_failed(error))
            for job in batch if batch[1:] else ():
                self._settle([job], policy)
        else:
            for job, answer in zip(batch, answers, strict=True):
                job.settle(answer)

    def _prepare(self, job: _Job) -> tuple[Sampling, str | None]:
        """Validate a request. Returns its sampling options, and the policy to call if the client runs the tools."""
        recipe, asked, usual = self.recipe, job.asked, self.usual
        try:
            options = _Options.model_validate(asked.body)
        except ValidationError as error:
            raise Refusal("{loc[0]}: {msg}.".format(**error.errors()[0])) from error
        sampling = replace(
            usual,
            temperature=usual.temperature if options.temperature is None else options.temperature,
            top_p=options.top_p or usual.top_p,
            max_new_tokens=min(options.max_completion_tokens or options.max_tokens or 2**31, usual.max_new_tokens),
        )
        self._check_images(asked)
        policies, policy = list(recipe.method.policies()), None
        for_agent = isinstance(recipe.settings, EpisodeSettings) and recipe.settings.agent
        if asked.conversation[0].tools or for_agent:
            policy = asked.model if policies[1:] else policies[0]
            if policy not in policies:
                raise Refusal(f"The model must be one of: {', '.join(policies)}.", 404, "model_not_found")
            job.conversation = self._worded(asked.conversation, options.row)
            contexts = [job.conversation]
        else:
            job.problem = self._read(asked, options.row)
            job.conversation, contexts = (
                recipe.task.conversation(job.problem),
                recipe.all_contexts(job.problem, "predict"),
            )
        limit = min(recipe.settings.max_prompt_tokens, (self.chat.positions or 2**31) - recipe.task.generated_tokens())
        for context in contexts:
            if self.chat.overflows(context, limit) or len(self.chat.prompt(context).ids) > limit:
                told = f"The prompt is too long: this server takes {limit:,} tokens (max_prompt_tokens)."
                raise Refusal(told, code="context_length_exceeded")
        job.tokens = len(self.chat.prompt(job.conversation).ids)
        return sampling, policy

    def _check_images(self, asked: Asked) -> None:
        """Refuse unsupported or oversized images before any is decoded."""
        total = 0
        for pixels in _pixels([asked.body["messages"], asked.body.get("row")]):
            if not self.chat.sees_images:
                raise Refusal("The request has images, but the model reads text only.")
            if (total := total + pixels) > MOST_PIXELS:
                raise Refusal(f"The images have over {MOST_PIXELS:,} pixels in all.", 413, "request_too_large")

    def _read(self, asked: Asked, columns: dict[str, Any]) -> Any:
        """The request as a row that `predict` reads."""
        cells = {"prompt": asked.body["messages"]} | columns
        problem = next(
            iter(
                self.recipe.task.read(Row(cells, "The request", "its row", Schema(self.recipe.task.fields)), "predict")
            )
        )
        if not all(image.startswith("data:") for image in problem.record().get("images", ())):
            raise Refusal("Images must be data: URLs.")
        return problem

    def _worded(self, conversation: Conversation, columns: dict[str, Any]) -> Conversation:
        if self.episodes and self.episodes.settings.agent:
            return self.episodes.agent_wording(conversation, {name: str(cell) for name, cell in columns.items()})
        task = self.recipe.task
        return task.apply_template(conversation, position=-1) if isinstance(task, QuestionTask) else conversation

    def _solved(self, batch: list[_Job]) -> list[Answer | Refusal]:
        """Run the task on each request. Tools have side effects, so an episode is played exactly once."""
        recipe, problems = self.recipe, [job.problem for job in batch]
        answers: list[Answer | Refusal] = []
        if self.episodes:
            for job, (episode,) in zip(batch, self.episodes.play(problems, self.sampler, 1), strict=True):
                sample = episode.sample()
                answers.append(
                    _failed(episode.error) if episode.error else self._reply(job, sample.text, sample.truncated)
                )
            return answers
        for job, output in zip(batch, recipe.harness.solve(problems, self.sampler), strict=True):
            text = recipe.task.answer(job.problem, output).get("response") or output["outputs"][0]
            answers.append(self._reply(job, text, bool(next(iter(output.get("truncated") or ()), False))))
        return answers

    def _reply(self, job: _Job, text: str, truncated: bool) -> Answer:
        return Answer(assistant(text), truncated, job.tokens, len(self.chat.encode(text)))

    def _called(self, batch: list[_Job], policy: str) -> list[Answer]:
        drawn = self.sampler.sample([self.chat.prompt(job.conversation) for job in batch], 1, policy)
        answers = []
        for job, (sample,) in zip(batch, drawn, strict=True):
            tools = job.conversation[0].tools
            message = self.chat.message(sample, tools) if tools else assistant(sample.text)
            answers.append(Answer(message, sample.truncated, job.tokens, len(sample.ids)))
        return answers
