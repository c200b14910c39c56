"""Running a batch of episodes with tools, an environment or an agent, and logging their metrics."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ..grammar import Grammar
from ..metrics import Tally
from ..model_interface import Chat, Sampler
from ..samples import DEFAULT_POLICY, Conversation, Sample, user
from ..settings.usercode import stored
from ..system.errors import UserError, log
from . import environments
from .agent import Agent, Agents, load_agent
from .batcher import RequestBatcher
from .config import OPENENV
from .content import Parts
from .episode import Episode
from .openenv import OpenEnvServer, Session
from .schemas import Tool
from .tools import ToolRunner, load_tools
from .world import World


@dataclass
class Start:
    """The inputs from which one problem's episodes start."""

    row: Mapping[str, Any]
    """For the environment's `reset`, or for the agent."""
    conversation: Conversation
    seed: int
    """Seeds the environment's initial state."""
    hinted: Conversation | None = None
    """The prompt to sample under, if it differs from the training prompt."""
    script: Sequence[Sample] = ()
    worded: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """Applies the task's prompt template to an agent's request."""
    answer_grammar: Grammar | None = None
    """Confines each reply that is not a tool call."""


class EpisodeRunner:
    """Runs episodes. The user's code is loaded on first use. `settings` must derive from `EpisodeSettings`."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self._schemas: dict[Any, Any] = {}
        self._open = threading.local()
        """`made` lists the environments that this thread keeps open. `serve` plays on several threads."""
        self._first: tuple[Start, Conversation] | None = None
        self._compiling = threading.Lock()
        self._seed_checked = self._warned_of_cuts = self._warned_of_images = False

    @cached_property
    def functions(self) -> list[Tool]:
        return load_tools(self.settings.tools, self.settings.tool_seconds)

    @cached_property
    def make(self) -> Callable[[Mapping[str, Any]], Any]:
        if self.settings.env.startswith(OPENENV):
            server = OpenEnvServer(self.settings.env.removeprefix(OPENENV), self.settings.tool_seconds)
            return lambda row: Session(server)
        return environments.load_environment(self.settings)

    @cached_property
    def agent(self) -> Agent:
        return load_agent(self.settings.agent)

    def check(self) -> None:
        """Loads the user's code, so that a mistake in it shows at once."""
        settings = self.settings
        if settings.agent and (settings.tools or settings.env):
            raise UserError("An --agent brings its own tools and environment. Drop --tools and --env.")
        if settings.agent and (settings.constrain or (settings.reply_pattern and settings.constrain is None)):
            raise UserError(
                "An --agent confines replies in its own requests, with response_format or tool_choice. "
                "Unset constrain and reply_pattern."
            )
        self.agent if settings.agent else self.schemas(World(ToolRunner(settings), self.functions))
        if settings.env:
            self.make  # noqa: B018

    def schemas(self, world: World) -> list[dict[str, Any]]:
        return world.schemas(self._schemas)

    @contextmanager
    def keep_open(self) -> Iterator[list[Any]]:
        """Keep environments open, so that rewards can read them, until the outermost such block ends."""
        if (made := getattr(self._open, "made", None)) is not None:
            yield made
            return
        self._open.made = made = list[Any]()
        try:
            yield made
        finally:
            self._open.made = None
            environments.close_all(made, self.settings.tool_seconds)

    def worlds(self, start: Start, n: int, caller: ToolRunner) -> list[World]:
        """`n` environments in the same initial state. Call it on the main thread, inside `keep_open`."""
        if not self.settings.env:
            return [World(caller, self.functions) for _ in range(n)]
        made, seconds = self._open.made, self.settings.tool_seconds
        first, *others = (environments.start(self.make, start.row, start.seed, made, seconds) for _ in range(n))
        same = [environments.in_same_state(first, other) if self.settings.same_start else other for other in others]
        return [World(caller, self.functions, *started) for started in (first, *same)]

    @contextmanager
    def remote(self, start: Start, caller: ToolRunner, openings: list[Parts]) -> Iterator[World]:
        """Hold an OpenEnv session for one episode only. `openings` collects its group's first observations."""
        session = self.make(start.row)
        try:
            with environments.wrapping_errors("Starting an OpenEnv session"):
                text = session.reset(**{"seed": start.seed, **start.row})
            openings.append(opening := (text,) if text else ())
            if self.settings.same_start and opening != openings[0]:
                raise environments.unequal_starts(openings[0], opening)
            yield World(caller, self.functions, session, opening)
        finally:
            session.close()

    def play(
        self, starts: Sequence[Start], sampler: Sampler, n: int, policies: Sequence[str] = (DEFAULT_POLICY,)
    ) -> list[list[Episode]]:
        """`n` episodes of each problem."""
        settings, batcher = self.settings, RequestBatcher(sampler, self.settings.max_prompt_tokens)
        caller, seeds = ToolRunner(settings, batcher), iter(sampler.seeds(len(starts) * n))
        score_failures = settings.score_failures or settings.failure_reward is not None
        new = partial(Episode, turns=settings.turns, score_failures=score_failures)
        groups = [[new(next(seeds), script=start.script) for _ in range(n)] for start in starts]
        begun: dict[Episode, tuple[Start, list[Parts]]] = {}
        for start, group in zip(starts, groups, strict=True):
            begun |= dict.fromkeys(group, (start, []))  # A group shares one list of first observations.
        worlds: dict[Episode, World] = {}

        def play_in(world: World, episode: Episode) -> None:
            start, schemas = begun[episode][0], self.schemas(world)
            opened, episode.environment = world.opened(start.conversation, schemas), world.environment
            if start.hinted:
                hinted = world.opened(start.hinted, schemas)
                episode.hinted = lambda conversation: [*hinted, *conversation[len(opened) :]]
            world.play(episode, opened, batcher, self._grammar(start, opened[0].tools, sampler.chat))

        def play(episode: Episode) -> None:
            start, openings = begun[episode]
            if settings.agent:
                episode.hinted = lambda conversation: _with_hint(conversation, start)
                agents.play(episode, start.row, start.worded)
            elif episode in worlds:
                play_in(worlds[episode], episode)
            else:
                with self.remote(start, caller, openings) as world:
                    play_in(world, episode)

        with self.keep_open(), ExitStack() as stack:
            if settings.agent:
                agents = Agents(self.agent, batcher, settings.agent_seconds, policies, settings.agent_formats)
                stack.enter_context(agents.serving())
            elif not settings.env.startswith(OPENENV):
                for start, group in zip(starts, groups, strict=True):
                    worlds.update(zip(group, self.worlds(start, n, caller), strict=True))
            batcher.run(list(begun), play, settings.sample_rows)
            for start, group in zip(starts, groups, strict=True):
                if settings.env and group[0].calls:
                    self._check_seed(start, group[0].calls[0].conversation, caller)
        self._warn_of_cut_results(list(begun))
        if caller.left_images_out and not self._warned_of_images:
            self._warned_of_images = True
            log.warning(
                f"The model reads text only, so it gets a note in place of each image from "
                f"{', '.join(sorted(caller.left_images_out))}. Give a vision model as --model if it needs them."
            )
        return groups

    def _grammar(self, start: Start, tools: Sequence[str], chat: Chat) -> Grammar | None:
        """What confines each turn: well-formed calls of the tools on offer, or else the answer."""
        if self.settings.constrain and tools:
            with self._compiling:
                return chat.call_grammar(tools, required=False, otherwise=start.answer_grammar)
        if self.settings.constrain and not start.answer_grammar:
            raise UserError(
                f"constrain=true has nothing to confine, since --env {stored(self.settings.env)} has no tools. "
                "Describe its replies with --set reply_pattern=REGEX, or set constrain=false."
            )
        return start.answer_grammar

    def _check_seed(self, start: Start, prompt: Conversation, caller: ToolRunner) -> None:
        """Reject an environment that ignores the seed and serves problems in sequence: all would get the first."""
        self._first = self._first or (start, prompt)
        if self._seed_checked or start.row == self._first[0].row:
            return
        if prompt == self._first[1] and self._ignores_seed(start, caller):
            raise UserError(
                f"--env {self.settings.env} ignores `seed`, and takes its next problem at each reset. Every episode "
                f"starts a new instance, so all would get the first problem ({prompt[-1].text[:60]!r}). Let reset "
                "choose the problem by its `seed`, or give --data whose columns tell reset which one to take."
            )
        self._seed_checked = True

    def _ignores_seed(self, start: Start, caller: ToolRunner) -> bool:
        if self.settings.env.startswith(OPENENV):
            with self.remote(start, caller, []) as world, environments.wrapping_errors("Resetting an OpenEnv session"):
                return world.environment.ignores_seed(user(*world.opening).text, {"seed": start.seed, **start.row})
        with self.keep_open() as made:
            return environments.ignores_seed(self.make, start.row, start.seed, made, self.settings.tool_seconds)

    def _warn_of_cut_results(self, episodes: Sequence[Episode]) -> None:
        if not self._warned_of_cuts and (count := sum(episode.results_cut for episode in episodes)):
            self._warned_of_cuts = True
            log.warning(
                f"{count:,} results or observations in {len(episodes):,} episodes were cut to "
                f"{self.settings.result_chars:,} characters. Raise result_chars if the model needs the rest."
            )


def _with_hint(conversation: Conversation, start: Start) -> Conversation:
    """Add the hint to an agent's prompt: replace the question where it appears, or else append the hinted one."""
    users = [place for place, message in enumerate(conversation) if message.role == "user"]
    if not start.hinted or not users:
        return conversation
    plain, hinted = start.conversation[-1].text, start.hinted[-1].text
    place = next((place for place in users if plain and plain in conversation[place].text), None)
    asked = conversation[at := users[0] if place is None else place]
    text = f"{asked.text}\n\n{hinted}".strip() if place is None else asked.text.replace(plain, hinted, 1)
    first, *rest = [asked.with_text(text) if number == at else message for number, message in enumerate(conversation)]
    added = "\n\n".join(message.text for message in start.hinted[:-1] if message not in start.conversation)
    return [replace(first, parts=(f"{added}\n\n", *first.parts)) if added else first, *rest]


def describe(episodes: Sequence[Episode], tally: Tally) -> None:
    """Log means per episode."""
    names = sum((episode.tool_calls for episode in episodes), Counter[str]())
    for episode in episodes:
        tally.add("episode/turns", len(episode.calls))
        tally.add("episode/calls", episode.tool_calls.total())
        tally.add("episode/failures", episode.tool_failures.total())
        tally.add("episode/crashed", bool(episode.error))
        tally.add("episode/broken", episode.broken)
        tally.add("episode/results_cut", episode.results_cut)
        for limit in ("turns", "context"):
            tally.add(f"episode/out_of_{limit}", episode.ran_out_of == limit)
        for name in sorted(names):
            tally.add(f"tool/{name}/calls", episode.tool_calls[name])
            tally.add(f"tool/{name}/failures", episode.tool_failures[name])
