"""The tools and the environment of one episode, which respond to each of the model's replies."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..grammar import Grammar
from ..samples import Conversation, Message, offering, user
from ..system.errors import RunError, UserError
from .batcher import RequestBatcher
from .content import Parts, has_images, parts_of
from .environments import TextEnvironment, checked_reward, tools_of
from .episode import Episode, OutOfRoom
from .mcp_client import McpTool
from .openenv import Session
from .schemas import Tool, schema_of
from .tools import ToolRunner, by_name


@dataclass
class World:
    caller: ToolRunner
    functions: Sequence[Tool] = ()
    environment: Any = None
    opening: Parts = ()
    """The first observation, as returned by the environment's `reset`."""

    def schemas(self, known: dict[Any, Any]) -> list[dict[str, Any]]:
        """The tool schemas. `known` caches them by environment class."""
        if (kind := type(self.environment)) not in known:
            tools, typed = by_name([*self.functions, *tools_of(self.environment)]), self.caller.settings.typed_arguments
            known[kind] = [t.schema if isinstance(t, McpTool) else schema_of(t, typed) for t in tools.values()]
        return known[kind] + (self.environment.schemas if isinstance(self.environment, Session) else [])

    def tools(self) -> dict[str, Tool]:
        named = by_name([*self.functions, *tools_of(self.environment)])
        for schema in self.environment.schemas if isinstance(self.environment, Session) else ():
            named[schema["function"]["name"]] = partial(self.environment.call, schema["function"]["name"])
        return named

    def opened(self, conversation: Conversation, schemas: list[dict[str, Any]]) -> Conversation:
        """The prompt with the tool schemas, and with the first observation appended to its last message as in TRL."""
        *earlier, last = conversation
        return offering([*earlier, replace(last, parts=(*last.parts, *self._readable(self.opening)))], schemas)

    def _readable(self, observation: Parts) -> Parts:
        """A tool's image may be incidental, but a model cannot act in an environment that it cannot see."""
        if has_images(observation) and not self.caller.sees_images:
            raise UserError(
                f"{type(self.environment).__name__} returns images, but the model reads text only. "
                "Give a vision model as --model, or return text."
            )
        return observation

    def respond(self, reply: Message, cut_off: bool, episode: Episode) -> tuple[list[Message], bool]:
        """The messages that answer a reply, and whether the episode is over. Rewards are added to the episode."""
        environment = self.environment
        episode.transcript.append(reply.as_dict())
        episode.answer = "" if reply.calls else reply.text
        remote = environment if isinstance(environment, Session) else None
        if reply.calls and not cut_off:
            tools = self.tools()
            results = [self.caller.answer(call, tools, episode) for call in reply.calls]
            episode.transcript += [result.as_dict() for result in results]
            return results, bool(remote and remote.done)
        if not isinstance(environment, TextEnvironment) or (remote and not remote.field):
            return [], True
        stepped, name = self.caller(environment.step, reply.text), f"{type(environment).__name__}.step"
        if not (isinstance(stepped, tuple | list) and len(stepped) == 3):
            raise RunError(f"{name} returned {repr(stepped)[:80]}. Return (observation, reward, done).")
        parts = self._readable(parts_of("" if stepped[0] is None else stepped[0]))
        observation = self.caller.cut(user(*parts), episode)
        reward = checked_reward(stepped[1], name)
        if reward is not None:
            episode.reward = (episode.reward or 0.0) + reward
        episode.transcript.append(observation.as_dict() | {"reward": reward})
        return [observation], bool(stepped[2])

    def settle(self, episode: Episode) -> None:
        """Add the environment's final reward to the episode."""
        environment = self.environment
        if isinstance(environment, Session) and not environment.field:
            idle = 0.0 if environment.server.rewards else None  # Taking no step earns nothing, where steps earn.
            episode.reward = checked_reward(environment.reward, "The OpenEnv server") or idle
        elif callable(getattr(environment, "get_reward", None)):
            last = checked_reward(self.caller(environment.get_reward), f"{type(environment).__name__}.get_reward")
            episode.reward = episode.reward if last is None else (episode.reward or 0.0) + last

    def play(
        self, episode: Episode, conversation: Conversation, batcher: RequestBatcher, grammar: Grammar | None
    ) -> None:
        """Run the episode. At a turn or context limit, environment rewards and a plain final reply still count."""
        try:
            over = False
            while not over:
                try:
                    call = batcher.ask(episode, conversation, grammar=grammar).result()
                except OutOfRoom as error:
                    if not episode.calls:
                        raise UserError(f"An episode cannot begin: {error}.") from None
                    break
                answers, over = self.respond(call.reply, call.sample.truncated, episode)
                conversation = [*conversation, call.reply, *answers]
            self.settle(episode)
            if not over and episode.reward is None and episode.calls[-1].reply.calls:
                episode.leave_unfinished()
        except (UserError, RunError, CancelledError):
            raise
        except (Exception, SystemExit) as error:
            episode.fail(error)
