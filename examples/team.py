"""A team for AT-GRPO: two roles add numbers until they agree. It makes its own problems, so it needs no data.

grpo-recipes train atgrpo --env examples/team.py:Estimate

`self.history` keeps quoted text within `history_bytes`, which the check of prompt lengths allows for. To run the
model's programs, set `runs_code = True` and call `self.sandbox.run(program, stdin)`; this file itself is not sandboxed.
Define `adopt` for the variants `apart` and `outcome`, `panel` for a team with a judge, and `grammar` for
`constrain=true`. recipes/atgrpo/envs/base.py documents each of them.
"""

from grpo_recipes.recipes.atgrpo.envs import Environment, Reward


class Estimate(Environment):
    roles = ("guesser", "checker")  # They act in this order. The last gives the answer.
    fields = {"question": (), "answer": ("target",)}  # Each field, with other names for its column.
    secret = ("answer",)  # Only `reward` and `success` see it.

    def generate(self, draw):  # Optional: rows for builtin:generated/*. Otherwise pass --data.
        a, b = draw.randint(1, 50), draw.randint(1, 50)
        return {"question": f"What is {a} + {b}?", "answer": str(a + b)}

    def start(self, task):  # Any state that can be deep-copied.
        return {"question": task["question"], "said": {}}

    def prompt(self, state, role):  # None skips the role's turn.
        others = [f"The {name} said {text}." for name, text in state["said"].items() if name != role]
        return f"{state['question']} Reply with a number.{self.history(others)}"

    def act(self, state, role, reply):  # Returns whether the action was valid.
        state["said"][role] = reply.strip()
        return reply.strip().isdecimal()

    def done(self, state):
        return self.result(state).isdecimal() and self.result(state) == state["said"].get("guesser")

    def result(self, state):
        return state["said"].get("checker", "")

    def success(self, result, task):
        return result == task["answer"]

    def reward(self, state, role, task):  # Optional: by default, success is the team's reward.
        said = state["said"][role]
        local = 0.2 * said.isdecimal() + (said == task["answer"])
        return Reward(team=self.success(self.result(state), task), local=local)
