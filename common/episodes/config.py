"""The settings of episodes."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, PositiveFloat, PositiveInt

from ..settings import usercode
from ..settings.fields import Resume, Section, Strings
from ..settings.mcp_spec import MCP, McpSpec
from ..settings.usercode import Code

EPISODE_OPTIONS = ("tools", "env", "agent")
EPISODE_TOKENS = 4096
"""The default `max_prompt_tokens` for episodes, where it limits the context of every turn."""
CALL_TOKENS = 96
"""The minimum `max_new_tokens` that a preset may give an episode, so that a tool call fits."""
OPENENV = "openenv:"


def anchored_tool(spec: str) -> str:
    if spec.startswith(MCP):
        return str(McpSpec.parse(spec).anchored())
    return usercode.anchored(f"{spec}:{usercode.ALL}" if Path(spec).suffix == ".py" else spec)


class EpisodeSettings(Section):
    tools: Annotated[Strings, AfterValidator(lambda specs: [*map(anchored_tool, specs)])] = []
    """Functions that the model may call: FILE.py:FN, FILE.py for its public ones, mcp:COMMAND or mcp:URL."""
    typed_arguments: Annotated[bool, Resume.BEFORE_RL] = True
    """Describe and build a tool's enums, dataclasses and pydantic models. Off: they are plain objects, as in TRL."""
    env: Code = ""
    """An environment: FILE.py:CLASS, or openenv:URL."""
    agent: Code = ""
    """Your own agent, as FILE.py:FN. It gets a row, and an endpoint's base_url and api_key."""
    turns: Annotated[PositiveInt, Resume.BEFORE_RL] = 6
    """The most model calls in one episode."""
    agent_returns: Annotated[Literal["auto", "reward", "answer"], Resume.BEFORE_RL] = "auto"
    """Whether a number that the agent returns is its `reward` or its `answer`. `auto` infers that from the first
    episodes, and asks you to set it where it cannot."""
    agent_formats: Annotated[bool, Resume.BEFORE_RL] = True
    """An agent's `response_format`, `tool_choice` and strict tools confine its replies. Off: they are ignored."""
    score_failures: Annotated[bool, Resume.BEFORE_RL] = True
    """An episode that the model breaks counts against it. Off, with no `failure_reward`: it is left unscored."""
    failure_reward: Annotated[float | None, Resume.BEFORE_RL] = None
    """The reward of an episode that the model breaks. Unset: less than every finished one of its group."""
    tool_seconds: Annotated[PositiveFloat, Resume.ALWAYS] = 30.0
    """Time limit of one call of a tool or of an environment, `reset` and `close` included."""
    agent_seconds: Annotated[PositiveFloat, Resume.ALWAYS] = 300.0
    """Most time that an agent may spend before, between or after its model calls."""
    result_chars: Annotated[PositiveInt, Resume.BEFORE_RL] = 2000
    """A tool's result, or an environment's answer to a reply, is cut to this many characters."""
    result_cut: Annotated[Literal["middle", "end"], Resume.BEFORE_RL] = "middle"
    """Whether the `middle` or the `end` is dropped from a result that is longer than `result_chars`."""
    parallel_tools: Annotated[bool, Resume.ALWAYS] = True
    """Run tools concurrently. Off: those that are not async run one at a time on the main thread, as in TRL."""
    same_start: bool = True
    """Refuse an environment that cannot start a group's episodes from one state."""

    @property
    def plays(self) -> bool:
        """Whether an attempt is an episode, and not one reply."""
        return bool(self.tools or self.env or self.agent)

    @property
    def self_contained(self) -> bool:
        """Whether an environment or agent can supply the prompt and the reward, so that rows need neither."""
        return bool(self.env or self.agent)

    def episode_code(self) -> list[str]:
        return [*self.tools, *(spec for spec in (self.env, self.agent) if ":" in spec and not spec.startswith(OPENENV))]
