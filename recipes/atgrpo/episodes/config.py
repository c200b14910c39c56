"""AT-GRPO's settings on episodes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, StringConstraints, model_validator

from ....common.grpo import QuestionSettings
from ....common.settings.fields import Section


class AgentRole(Section):
    frozen: bool = False
    """Its calls are not trained on."""


def _by_name(roles: Any) -> Any:
    names = [name.strip() for name in roles.split(",")] if isinstance(roles, str) else roles
    return {name: {} for name in names} if isinstance(names, list | tuple) else names


RoleName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][\w-]*$")]
"""Restricted, because a role's weights are saved in a folder of that name."""


class EpisodeTreeSettings(QuestionSettings):
    sampling: Literal["tree", "trajectory"] = "tree"
    """Compare replies turn by turn, or an agent's role by role (`tree`); or compare whole episodes (`trajectory`)."""
    continuation: Literal["best", "first"] = "best"
    """The episode continues from the `best` candidate, or from the `first`."""
    policies: Literal["shared", "per-role"] = "shared"
    """An agent's roles have one `shared` policy, or one `per-role`: an adapter if `lora_rank` is set, or else a
    model."""
    roles: Annotated[dict[RoleName, AgentRole], BeforeValidator(_by_name)] = {}
    """The names that an agent asks for as its `model`, such as [planner,solver]. Each may set `frozen`."""
    advantage_epsilon: PositiveFloat = 1e-6
    """Added to a group's standard deviation."""

    @model_validator(mode="after")
    def _need_roles(self) -> Self:
        if (self.roles or self.policies == "per-role") and not self.agent:
            raise ValueError("Only an --agent has roles. With --tools or --env, unset roles and policies")
        if self.policies == "per-role" and not self.roles:
            raise ValueError("A policy for each role needs their names. List them with --set roles=[NAME,NAME]")
        frozen = [role.frozen for role in self.roles.values()]
        if any(frozen) and (self.policies == "shared" or all(frozen)):
            raise ValueError("Freezing a role needs a policy for each (--variant adapters), and one that is trained")
        if any(frozen) and self.sampling == "trajectory":
            raise ValueError("Freezing a role needs a group for each. Leave sampling at tree")
        return self
