"""The tiny models' warm-up: a game's prompts answered with a move drawn at random from the open ones.

It teaches the format and to read the prompt, and nothing about the goal, so all sense of direction comes from RL.
"""

from dataclasses import replace
from functools import partial

from ....common.samples import Conversation, assistant, user
from ....common.stages import TinyModel
from ....common.system.seeds import rng
from ..config import AtgrpoSettings, GameSettings
from ..envs.plan_path import PlanPath
from ..envs.sokoban import Sokoban

_HINTS = (0, 0, 1, 1, 1, 1, 2, 4, 6)
"""How many proposals a planner has seen: none when it is alone, and several as a judge."""


def warm_up_conversation(env: PlanPath | Sokoban, number: int) -> Conversation:
    draw = rng(f"{env.settings.env} warm-up", number)
    state, role = env.start(env.generate(draw)), env.roles[-(number % 2)]
    free = env.legal_moves(state.board)
    for helper in env.roles[: draw.choice(_HINTS) * (number % 2)]:
        env.act(state, helper, draw.choice(free))
    return [user(env.prompt(state, role)), assistant(f" {draw.choice(free)}")]


_MAZES = AtgrpoSettings(agents=7, game=GameSettings(size=5, tool="moves", view="symbols", moves_per_turn=1))
_ROOMS = AtgrpoSettings(env="sokoban", agents=7, game=GameSettings(tool="moves", view="offsets", moves_per_turn=1))
PLAN_PATH = TinyModel(
    partial(warm_up_conversation, PlanPath(_MAZES)), steps=400, learning_rate=2e-3, hidden=64, layers=2, vocabulary=300
)
SOKOBAN = replace(
    PLAN_PATH, conversation=partial(warm_up_conversation, Sokoban(_ROOMS)), steps=200, vocabulary=360, init_std=0.05
)
