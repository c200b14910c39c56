"""The three games, against solvers that share no code with them."""

import itertools
import random
from collections import deque

import kit
import pytest
from grpo_recipes.common.data.problems import load
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.recipes.atgrpo.envs.grid import directions
from scripted_team import sandboxed

GAMES = ("plan-path", "sokoban", "sudoku")


def game(env, count=60, **options):
    sizes = dict.fromkeys(("train", "validation", "test"), count)
    options = {"tool": "moves", "scores": "shaped"} | options
    return kit.make_recipe("atgrpo", "gpu", env=env, game=options, instances=sizes)


def play(recipe, board, *replies):
    state = recipe.env.start({"board": board})
    for reply in replies:
        recipe.env.act(state, "planner", reply)
    return state


def search(board):
    """Breadth-first search for Plan-Path and Sokoban."""
    tiles = {complex(c, r): tile for r, row in enumerate(board.split("/")) for c, tile in enumerate(row) if tile != "#"}
    me, box, goal = (next((at for at in tiles if tiles[at] in marks), None) for marks in ("SP+", "B", "G+"))
    queue, seen = deque([(me, box, "")]), set()
    while True:
        me, box, route = queue.popleft()
        if (me if box is None else box) == goal:
            return route
        for letter, step in zip("UDLR", (-1j, 1j, -1, 1), strict=True):
            after = (me + step, box + step if me + step == box else box)
            if all(at in tiles for at in after if at is not None) and after not in seen:
                seen.add(after)
                queue.append((*after, route + letter))


def fill_in(board):
    digits = board.replace("/", "")
    side = len(board.split("/"))
    box = round(side**0.5)
    if (blank := digits.find(".")) < 0:
        return str([list(map(int, row)) for row in board.split("/")])
    r, c = divmod(blank, side)
    seen = {
        digits[i * side + j]
        for i, j in itertools.product(range(side), repeat=2)
        if i == r or j == c or (i // box, j // box) == (r // box, c // box)
    }
    tries = (fill_in(board.replace(".", digit, 1)) for digit in "123456789"[:side] if digit not in seen)
    return next(filter(None, tries), None)


@pytest.mark.parametrize(("env", "size", "count"), [*((env, None, 100) for env in GAMES), ("sudoku", 9, 2)])
def test_an_independent_solver_wins_every_generated_game(env, size, count):
    recipe = game(env, count, size=size)
    problems = load(recipe, ["builtin:generated/train", "builtin:generated/test"], "eval")
    solver = fill_in if env == "sudoku" else search
    metrics = recipe.harness.score(problems, [{"outputs": [f"So:\n#### {solver(p.task['board'])}"]} for p in problems])
    assert (metrics["success"].value, metrics["mean_turns"].value) == (1, 1)
    assert recipe.harness.score(problems, [{"outputs": ["no idea"]}] * len(problems))["success"].value == 0


@pytest.mark.parametrize(("env", "size"), [("plan-path", 3), ("sokoban", 5), ("sudoku", 4)])
def test_splits_are_disjoint_and_repeatable_even_where_boards_are_few(env, size):
    def boards(split):
        return [p.task["board"] for p in load(game(env, 150, size=size), [f"builtin:generated/{split}"], "eval")]

    train, test = boards("train"), boards("test")
    assert not set(train) & set(test)
    assert len(set(test)) > 20
    assert test == boards("test")


def test_wasted_moves_pay_only_under_the_authors_discount():
    empty = "/".join(["S" + "." * 9, *["." * 10] * 8, "." * 9 + "G"])

    def scores(**options):
        return [play(game("plan-path", **options), empty, waste + "D" * 9 + "R" * 9).team for waste in ("", "DU" * 10)]

    assert scores(discount=0.99) == pytest.approx([20.85, 23.65])
    assert scores() == pytest.approx([19.32, 18.62])


def test_prompts_show_the_current_position_and_the_shortest_route_spans_turns():
    recipe = game("plan-path")
    assert ".#G\nS..\n..." in recipe.env.prompt(play(recipe, "S#G/.../...", "D"), "tool")
    assert play(recipe, "S#G/.../...", "DRR", "U").team == pytest.approx(1 - 0.01 + 1.5)


def test_sokoban_scores_and_its_timeout_is_no_success():
    recipe = game("sokoban", moves_per_turn=500)
    assert play(recipe, "PB.G", "L").team == pytest.approx(-0.05)
    assert play(recipe, "PB.G", "RR").team == pytest.approx(2 * (0.1 - 0.01) + 11)
    state = play(recipe, ".PB.G", "LR" * 100 + "RR")
    assert recipe.env.done(state)
    assert not recipe.env.success(recipe.env.result(state), {})
    assert state.team == pytest.approx(-2 - 5)


def test_sudoku_clues_cannot_be_overwritten():
    recipe, board = game("sudoku"), "123./34../2.../...."
    other = play(recipe, board, "[[2,1,4,3],[4,3,2,1],[1,2,3,4],[3,4,1,2]]")
    assert (recipe.env.result(other), other.team) == ({"board": board, "solved": False}, pytest.approx(-0.51))
    for fill in ("[[0, 0, 4]]", "[[0, 3, 1]]", "[[7, 0, 1]]", "[[0, 3, 5]]"):
        assert play(recipe, board, fill).team == pytest.approx(-0.31)
    assert play(recipe, board, "(0, 3, 4)").team == pytest.approx(-0.01 + 0.5 / 16 + 0.02)
    assert play(recipe, board, "1234\n3412\n2143\n4321").team == pytest.approx(2.49)


def test_move_lists_are_read_strictly_unless_asked():
    assert {directions(text) for text in ("DRU", " D R U.", "['D', 'R', 'U']", "down, Right, up\nbye")} == {"DRU"}
    assert {directions(text) for text in ("", "[]", "DRX", "go down")} == {None}
    assert directions("I go down, then left", loose=True) == "DL"
    state = play(game("plan-path"), "S.G", "#### []")
    assert (state.team, state.local) == (-1, -2)


def test_the_random_baseline_has_the_models_moves_and_only_legal_ones():
    env = kit.make_recipe("atgrpo", turns=2).env  # Two moves: right, then left or right.
    wins = [env.baselines({"board": "S.G"}, random.Random(seed))["random_legal_success"] for seed in range(400)]
    assert 0.42 < sum(wins) / 400 < 0.58
    assert env.baselines({"board": "S..G"}, random.Random(0)) == {"random_legal_success": 0}


@pytest.mark.parametrize(
    ("env", "board", "message"),
    [
        ("plan-path", "S#G", "has no solution"),
        ("plan-path", "S.G/..", "equally long rows"),
        ("plan-path", "S.S", "exactly one S"),
        ("plan-path", "SxG", "replace 'x'"),
        ("sokoban", "BP.G", "has no solution"),
        ("sudoku", "11../..../..../....", "has no solution"),
        ("sudoku", "123./...4/..../....", "has no solution"),
        ("sudoku", "1234/3412/2143/4321", "already solved"),
    ],
)
def test_an_unusable_board_is_named(env, board, message, tmp_path):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        load(game(env), [kit.write_jsonl(tmp_path / "boards.jsonl", [{"board": board}])], "train")


@sandboxed
def test_the_tool_program_is_scored_without_moving_and_the_planner_sees_its_output():
    env = game("plan-path", tool="python").env
    state = env.start({"board": "S..G"})
    assert env.act(state, "tool", "```python\nprint(['R'] * (len(input()) - 1))\n```")
    assert env.reward(state, "tool", {}) == pytest.approx((0, 3 - 0.03 + 1.5))
    assert not env.done(state)
    assert "It printed: ['R', 'R', 'R']" in env.prompt(state, "planner")
    assert not env.act(state, "tool", "print('RRR'); 1 / 0")
    assert env.reward(state, "tool", {}).local == -2


def test_no_game_of_tiny_sokoban_opens_with_another_split_s_prompt():
    recipe = kit.make_recipe("atgrpo", "tiny-sokoban", instances={"train": 300, "validation": 60, "test": 60})
    env = recipe.env
    train, validation, test = (
        {env.prompt(env.start(problem.task), "tool") for problem in load(recipe, [f"builtin:fresh/{split}"], "eval")}
        for split in ("train", "validation", "test")
    )
    assert len(validation | test) == 120 and train.isdisjoint(validation | test)
    assert env.prompt(env.start({"board": "######/#P...#/#....#/#.B..#/#.#G.#/######"}), "tool") == (
        "tool box:DD box:R goal:D goal:R wall:D open D R"
    )
