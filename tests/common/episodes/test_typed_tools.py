"""A tool's arguments are described and built from their type hints."""

import json
from dataclasses import dataclass
from datetime import date
from enum import Enum
from functools import partial
from typing import Literal, TypedDict

import pytest
from grpo_recipes.common.resolving import upgrades
from playing import add, call, in_turn, recipe_with, roll
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema


class Shelf(Enum):
    UPPER = "upper"
    LOWER = "lower"


@dataclass
class Size:
    width: int


class Crate(BaseModel):
    title: str = Field(description="On its label.")
    size: Size
    shelf: Shelf | None = None


class Note(TypedDict):
    shelf: Shelf


class Folder(BaseModel):
    inner: list["Folder"]


SHELF = {"enum": ["upper", "lower"], "type": "string"}
SIZE = {"properties": {"width": {"type": "integer"}}, "required": ["width"], "type": "object"}
CRATE = {
    "properties": {
        "title": {"description": "On its label.", "type": "string"},
        "size": SIZE,
        "shelf": SHELF | {"nullable": True, "default": None},
    },
    "required": ["title", "size"],
    "type": "object",
}
NOTE = {"properties": {"shelf": SHELF}, "required": ["shelf"], "type": "object"}


def taking(hint, documented=True):
    def take(value):
        return repr(value)

    take.__annotations__, take.__doc__ = {"value": hint}, "Takes.\n\nArgs:\n    value: It." if documented else None
    return take


def played(reply, **settings):
    """The first tool's schema as the model saw it, and the call's result."""
    (group,), _, _ = roll(recipe_with(**settings), in_turn(reply, "Done."))
    conversation = group.samples[0].source.calls[1].conversation
    return json.loads(conversation[0].tools[0]), conversation[-1].text


@pytest.mark.parametrize("documented", [True, False])
@pytest.mark.parametrize(
    ("hint", "schema", "written", "built"),
    [
        (Shelf, SHELF, "upper", Shelf.UPPER),
        (Shelf | None, SHELF | {"nullable": True}, None, None),
        (list[Size], {"items": SIZE, "type": "array"}, [{"width": 2}], [Size(2)]),
        (Crate, CRATE, {"title": "A", "size": {"width": 2}}, Crate(title="A", size=Size(2))),
        (dict[str, Shelf], {"additionalProperties": SHELF, "type": "object"}, {"a": "lower"}, {"a": Shelf.LOWER}),
        (list[Note], {"items": NOTE, "type": "array"}, [{"shelf": "upper"}], [{"shelf": Shelf.UPPER}]),
        (date, {"format": "date", "type": "string"}, "2020-01-02", date(2020, 1, 2)),
        (Literal["a", "b"], {"enum": ["a", "b"], "type": "string"}, "b", "b"),
        (float, {"type": "number"}, 2, 2),
    ],
)
def test_an_argument_is_described_in_full_and_built(hint, schema, written, built, documented):
    shown, result = played(call("take", value=written), tools=[taking(hint, documented)])
    parameters = {"value": schema | ({"description": "It."} if documented else {})}
    assert shown["function"]["parameters"] == {"type": "object", "properties": parameters, "required": ["value"]}
    assert result == repr(built)


def test_a_recursive_model_keeps_its_definition():
    shown, result = played(call("take", value={"inner": [{"inner": []}]}), tools=[taking(Folder)])
    assert result == "Folder(inner=[Folder(inner=[])])" and list(shown["function"]["parameters"]["$defs"]) == ["Folder"]


@pytest.mark.parametrize(
    ("hint", "written", "told"),
    [(Crate, {"title": "A", "size": {}}, "value.size.width: Field required"), (Literal["a"], "c", "should be 'a'")],
)
def test_a_wrong_argument_is_an_error_that_names_it(hint, written, told):
    assert told in played(call("take", value=written), tools=[taking(hint)])[1]


def test_methods_and_partials_are_built_too():
    class Yard:
        def reset(self):
            pass

        def take(self, value: "Shelf", key=""):
            return value.name

    assert played(call("take", value="upper"), env=Yard)[1] == "UPPER"
    shown, result = played(call("take", value="upper"), tools=[partial(Yard.take, None, key="secret")])
    assert result == "UPPER" and shown["function"]["parameters"]["properties"] == {"value": SHELF}


@pytest.mark.parametrize("tool", [add, taking(list[Literal["a"]] | None), taking(tuple[int, str])])
def test_a_schema_that_trl_gives_in_full_is_kept_to_the_letter(tool):
    assert json.dumps(played(call(), tools=[tool])[0]) == json.dumps(get_json_schema(tool))


def test_a_stored_run_keeps_its_schemas_and_its_plain_arguments():
    typed = upgrades.config({"format_version": 2, "tools": []}, "config.yaml")["typed_arguments"]
    shown, result = played(call("take", value="upper"), tools=[taking(Shelf)], typed_arguments=typed)
    assert shown == get_json_schema(taking(Shelf)) and result == "'upper'"
