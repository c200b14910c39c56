"""The rewards for shortest solutions and against deadlocks, and the hard boards."""

import itertools

import kit
import pytest
from grpo_recipes.common.data.problems import load
from scripted_team import BOARD, rewards, roll_out, team


def scores(board, *replies, env="plan-path", scores="route"):
    game = team(env=env, scores=scores).env
    state = game.start({"board": board})
    for reply in replies:
        game.act(state, "planner", reply)
    return state.team, state.local


@pytest.mark.parametrize("preset", ["tiny", "demo", "gpu", "paper"])
def test_the_presets_choose_them(preset):
    assert kit.make_recipe("atgrpo", preset).settings.game.scores == "route"


def test_a_needed_detour_pays_where_shaping_punishes_it():
    assert scores(BOARD, "D", scores="shaped") < scores(BOARD, "R", scores="shaped")
    assert scores(BOARD, "D") == pytest.approx((1 / 4, 0.2 + 0.8 / 4))
    assert scores(BOARD, "R") == pytest.approx((0, 0.1))
    assert scores(BOARD, "DRRU") == pytest.approx((2, 1))
    assert scores(BOARD, "RDRRU") == pytest.approx((2, 0.1 + 0.1 * 4 / 5 + 0.8 * 4 / 5))
    assert scores(BOARD, "D", "D") == pytest.approx((-1 / 4, 0.2 - 0.8 / 3))


def test_a_deadlock_is_the_worst_list_and_is_paid_for_once():
    room = "...../.PB../..G../....."
    assert scores(room, "URD", env="sokoban") == pytest.approx((2, 1))
    assert scores(room, "RR", env="sokoban") == pytest.approx((-1, -0.6))  # The box is against the right edge.
    assert scores(room, "RR", "L", env="sokoban") == pytest.approx((0, 0.2))
    assert sum(scores(room, "?", env="sokoban")) < sum(scores(room, "RR", env="sokoban"))


def test_a_sudoku_list_earns_by_the_cells_that_it_fills():
    board = "123./3412/2143/432."
    assert scores(board, "[[0, 3, 4], [3, 3, 2]]", env="sudoku") == pytest.approx((0.5, 0.1 + 0.05 + 0.4))
    assert scores(board, "1234/3412/2143/4321", env="sudoku") == pytest.approx((2, 1))


def test_no_episode_returns_more_than_the_direct_one():
    recipe, chat = team("single-grpo", scores="route", group_size=2, turns=3), kit.scripted(None).chat

    def episode_return(*turns):
        return rewards(roll_out(recipe, [turn for turn in turns for _ in range(2)], "S..G", chat=chat)[0])[0][0]

    others = [episode_return(*turns) for turns in itertools.product(("R", "L", "RL", "RR"), repeat=3)]
    assert max(others) < episode_return("RRR")


def test_hard_rooms_never_have_the_box_beside_its_goal_and_the_plain_ones_stay():
    recipe = kit.make_recipe("atgrpo", "paper", env="sokoban")

    def gaps(source):
        rooms = [recipe.env.start(problem.task).board for problem in load(recipe, source, "eval")]
        return [abs(room.box[0] - room.goal[0]) + abs(room.box[1] - room.goal[1]) for room in rooms]

    hard = gaps(recipe.settings.eval_data)
    assert (len(hard), min(hard)) == (100, 2)
    assert gaps(["builtin:generated/test"]).count(1) > 40
