"""An agent sends its whole history at every turn, and a plain message is read only once."""

import weakref

from grpo_recipes.common.endpoint.requests import read_request
from grpo_recipes.common.episodes.playing import Start, _with_hint
from grpo_recipes.common.samples import user


def read(*messages):
    return read_request({"messages": [{"role": role, "content": text} for role, text in messages]}, "").conversation


def test_a_message_is_read_once_and_forgotten_with_its_last_conversation():
    first = read(("system", "Be brief."), ("user", "Go."))
    second = read(("system", "Be brief."), ("user", "Go."), ("assistant", "Go."), ("developer", "Go."))
    assert second[1] is first[1] and [m.role for m in second] == ["system", "user", "assistant", "system"]
    held = weakref.ref(first[1])
    del first, second
    assert held() is None


def test_a_question_that_is_repeated_gets_its_hint_once():
    conversation = read(("system", "Be brief."), ("user", "Go."), ("assistant", "No."), ("user", "Go."))
    hinted = _with_hint(conversation, Start({}, [user("Go.")], 0, [user("Go. It is 7.")]))
    assert [message.text for message in hinted] == ["Be brief.", "Go. It is 7.", "No.", "Go."]
