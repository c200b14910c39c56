"""The user's files get the helpers beside them, however they import them."""

import kit
import pytest
from grpo_recipes.common.runs import code
from grpo_recipes.common.settings import usercode

EXECUTE = "\nhelpers = util.module_from_spec(spec)\nspec.loader.exec_module(helpers)"
WAYS = [
    "import importlib\nhelpers = importlib.import_module('helpers')",
    "from importlib import import_module\nNAME = 'helpers'\nhelpers = import_module(NAME)",
    "import importlib.metadata, importlib.util\nhelpers = importlib.reload(importlib.import_module('helpers'))",
    "import importlib\nhelpers = importlib.import_module('lib.deep')",
    "helpers = __import__('helpers', fromlist=['VALUE'])",
    "import importlib.util as util\nspec = util.find_spec('helpers')" + EXECUTE,
    "from importlib import util\nfrom pathlib import Path\n"
    "spec = util.spec_from_file_location('any', Path(__file__).parent / 'helpers.py')" + EXECUTE,
]


def project(folder, way, value):
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    (folder / "lib/deep.py").write_text(f"VALUE = {value}\n")
    (folder / "helpers.py").write_text("from lib.deep import VALUE\n")
    (folder / "reward.py").write_text(f"{way}\n\ndef value(**_):\n    return helpers.VALUE\n")
    return f"{folder}/reward.py:value"


@pytest.mark.parametrize("way", WAYS)
def test_two_rewards_each_get_their_own_helper_and_see_its_edits(tmp_path, way):
    rewards = [usercode.load(project(tmp_path / str(value), way, value), "") for value in (1, 2)]
    assert [reward() for reward in rewards] == [1, 2]
    assert usercode.load(project(tmp_path / "1", way, 3), "")() == 3


@pytest.mark.parametrize("way", WAYS)
def test_such_a_helper_is_part_of_the_code_s_digest(tmp_path, way):
    recipe = kit.make_recipe("grpo", reward=[project(tmp_path, way, 1)])
    before = code.code_digest(recipe)
    project(tmp_path, way, 2)
    assert code.code_digest(recipe) != before
