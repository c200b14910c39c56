"""A student's sample as its teacher reads it: the generated ids as they are, in the teacher's own chat template."""

from collections.abc import Iterable
from functools import lru_cache

from ..samples import Conversation, Message, Prompt, Sample, user
from ..text.chat import Chat


def swapped(ids: Iterable[int], student: Chat, teacher: Chat) -> list[int]:
    """The ids with the two models' end-of-turn tokens exchanged."""
    ends = {student.end_id: teacher.end_id, teacher.end_id: student.end_id}
    return [ends.get(token, token) for token in ids]


@lru_cache(maxsize=8)
def _thinking_opener(chat: Chat) -> tuple[int, ...]:
    """The ids with which the template itself starts a reply's `<think>` block, if it does."""
    ids = chat.prompt([user("a")]).ids if chat.opens_thinking() else ()
    endings = (ids[-length:] for length in range(1, len(ids)))
    return next((ending for ending in endings if "<think>" in chat.decode(ending, control=True)), ())


def rerendered(sample: Sample, student: Chat, teacher: Chat) -> Sample:
    """Tokens that were not written from messages, such as those of a prompt built by hand, stay as they are."""
    whole = sample.prompt.extended(sample.ids, sample.rendered)
    trained, spans = [False] * len(sample.prompt.ids) + sample.mask, list(whole.rendered)
    vocabulary = len(teacher.tokenizer)

    def opened_as_the_student_s(ids: Iterable[int], messages: Conversation | tuple[Message, ...]) -> list[int]:
        written, theirs = tuple(ids), _thinking_opener(teacher)
        if messages[-1].role == "assistant" or (theirs and written[-len(theirs) :] != theirs):
            return list(written)
        return [*written[: len(written) - len(theirs)], *_thinking_opener(student)]

    prompt, done = sample.prompt, len(sample.prompt.ids)
    if spans and not spans[0].start:
        opening = spans.pop(0)
        conversation, done = sample.teacher_prompt or list(opening.messages), opening.length
        prompt = teacher.prompt(conversation)
        prompt = Prompt(tuple(opened_as_the_student_s(prompt.ids, conversation)), prompt.pictures)
    read = Sample(prompt, [], [], policy=sample.policy, temperature=sample.temperature)

    def copy(start: int, end: int) -> None:
        """A student may draw one of its head's padding rows, which the teacher need not have."""
        read.ids += [t if t < vocabulary else teacher.pad_id for t in swapped(whole.ids[start:end], student, teacher)]
        read.mask += trained[start:end]

    for span in (span for span in spans if span.start >= done):
        copy(done, span.start)
        inserted = opened_as_the_student_s(teacher.next_turn(read, *span.messages), span.messages)
        read.ids, read.mask, done = read.ids + inserted, read.mask + [False] * len(inserted), span.start + span.length
    copy(done, len(whole.ids))
    return read
