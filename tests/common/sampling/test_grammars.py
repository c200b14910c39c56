"""Confined replies: what is sampled, and that training scores that same distribution."""

import json
import re
from dataclasses import replace

import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.grammar import Grammar, GrammarError, pattern_grammar
from grpo_recipes.common.loss import format_term, grpo_terms, smoothing_term
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import user
from grpo_recipes.common.sampling.decoding import eager
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.scoring import confined
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.scoring.tiny_model import build_processor
from grpo_recipes.common.settings import Settings
from grpo_recipes.common.stages import TinyModel
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.training.update import Updater

LABELS = ["box 1", "box 12", "box 2", "the sum", "no"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Graz"]}, "days": {"type": "integer", "minimum": 1, "maximum": 30}},
    "required": ["city", "days"],
}


def sampler_of(policies, tokens=60, **sampling):
    return Sampler(LocalEngine(policies, 64), policies.first.chat, Sampling(tokens, **sampling))


def drawn(policies, grammars, n=6, **sampling):
    sampler = sampler_of(policies, **sampling)
    prompts = [sampler.chat.prompt([user("The sum " * (number + 1))]) for number in range(len(grammars))]
    with sampler.engine.session():
        return sampler.sample(prompts, n, grammars=grammars)


@pytest.fixture(scope="module")
def policies(models):
    return kit.load_policies(models())


def test_each_kind_of_grammar_is_kept_beside_free_replies(policies):
    titles = ["Heat (1995)", "Heat 2 (2027)", "Her (2013)", "Up (2009)"]
    grammars = [Grammar.one_of(LABELS), Grammar.of_schema(SCHEMA), pattern_grammar(r"\d{2}-[ab]+!")]
    labels, objects, patterns, lists, free = drawn(policies, [*grammars, Grammar.of_lines(titles, 4), None], n=12)
    assert len({s.text for s in labels}) > 1 and {s.text for s in labels} <= set(LABELS)
    assert all(
        json.loads(s.text)["city"] in ("Oslo", "Graz") and 1 <= json.loads(s.text)["days"] <= 30 for s in objects
    )
    assert all(re.fullmatch(r"\d{2}-[ab]+!", s.text) for s in patterns)
    assert all(sorted(s.text.split("\n")) == titles for s in lists) and len({s.text for s in lists}) > 3
    assert not any(s.confined or s.text in LABELS for s in free)


def test_thinking_is_free_and_the_answer_after_it_is_not(policies):
    chat, grammar = policies.first.chat, replace(Grammar.one_of(LABELS), thinks=True)

    def allows(text):
        matcher = chat.grammars.matcher(grammar)
        for token in [*chat.encode(text), chat.end_id]:
            if not matcher.allowed.mask(len(chat.tokenizer))[token]:
                return False
            matcher.consume(token)
        return True

    assert allows("no") and allows("<think>Any {thing}\nat all.</think>\n\nno")
    assert not allows("<think>Any thing.</think>maybe") and not allows("I think no") and not allows("<think>no")


@pytest.mark.parametrize("name", ["llama", *list(kit.ARCHITECTURES)[1:][::3]])
def test_the_trainer_scores_what_was_sampled(models, name):
    policies = kit.load_policies(models(name))
    groups = drawn(policies, [Grammar.one_of(LABELS), Grammar.of_schema(SCHEMA), None], n=3, tokens=40, temperature=0.8)
    samples = [sample for group in groups for sample in group]
    with torch.no_grad():
        scored = score(policies.first, samples, entropy=True)
    assert scored.logprobs.numpy() == pytest.approx(np.concatenate([s.sampler_logprobs for s in samples]), abs=2e-4)
    assert scored.entropy.numpy() == pytest.approx(np.concatenate([s.sampler_entropy for s in samples]), abs=2e-4)


def allowed_by_enumeration(chat, before):
    """The next token of every label that begins with these tokens."""
    spellings = [[*chat.encode(label), chat.end_id] for label in LABELS]
    return list({tokens[len(before)] for tokens in spellings if tokens[: len(before)] == before})


@pytest.mark.parametrize(("on_tree", "few"), [(True, 1024), (True, 0), (False, 1024)])
def test_the_gradient_equals_that_of_an_enumerated_grammar(models, monkeypatch, on_tree, few):
    monkeypatch.setattr(confined, "FEW_TOKENS", few)
    settings = Settings(trl={"max_grad_norm": 0})
    policies = kit.load_policies(models(), settings)
    policies.first.shares = on_tree
    chat, module = policies.first.chat, policies.first.module
    samples = [s for group in drawn(policies, [Grammar.one_of(LABELS)] * 2, temperature=0.8) for s in group]
    for number, sample in enumerate(samples):
        sample.advantages, sample.reward = np.full(sample.length, number % 3 - 1.0), 0.0
    Updater(policies, settings).backward(
        samples, [grpo_terms(settings)[0], format_term(0.5), smoothing_term(0.3)], Tally()
    )
    actual, loss = kit.gradient(policies), 0

    for sample in samples:
        logits = module(torch.tensor([[*sample.prompt.ids, *sample.ids]])).logits[0, len(sample.prompt.ids) - 1 : -1]
        for place, (token, logprobs) in enumerate(zip(sample.ids, (logits / 0.8).log_softmax(-1), strict=True)):
            allowed = allowed_by_enumeration(chat, sample.ids[:place])
            mass = logprobs[allowed].logsumexp(0)
            assert token in allowed
            loss -= (
                sample.advantages[place] * (logprobs[token] - mass)
                + 0.5 * mass
                + 0.3 * (logprobs[allowed] - mass).mean()
            )
    (loss / sum(len(sample.ids) for sample in samples)).backward()
    kit.assert_close(actual, kit.gradient(policies), 1e-3)


def test_a_forced_token_takes_no_decoding_step(policies, monkeypatch):
    steps, step = [], eager._Batch.step
    monkeypatch.setattr(eager._Batch, "step", lambda self, rows: steps.append(rows) or step(self, rows))
    ((sample,),) = drawn(policies, [Grammar.of_schema(SCHEMA)], n=1)
    sets = policies.first.chat.grammars.allowed_at(sample.confined[0][2], tuple(sample.ids))
    choices = sum(allowed.count > 1 for allowed in sets)
    assert len(steps) == choices < len(sample.ids) / 3


def test_a_reply_does_not_depend_on_the_rest_of_its_batch(policies):
    sampler, grammar = sampler_of(policies), Grammar.of_schema(SCHEMA)
    prompt = sampler.chat.prompt([user("The sum")])
    with sampler.engine.session():
        together = sampler.sample([prompt] * 4, seeds=[1, 2, 3, 4], grammars=[grammar, grammar, None, grammar])
        alone = [sampler.sample([prompt], seeds=[seed], grammars=[grammar])[0] for seed in (1, 2, 4)]
    assert [together[row][0].ids for row in (0, 1, 3)] == [sample.ids for (sample,) in alone]


def test_a_confined_turn_is_found_after_text_that_the_model_did_not_write(policies):
    sampler = sampler_of(policies, tokens=20)
    with sampler.engine.session():
        ((first,),) = sampler.sample([sampler.chat.prompt([user("The sum")])], max_new_tokens=3)
        inserted = sampler.chat.encode(" and then")
        prompt = replace(first.prompt, ids=(*first.prompt.ids, *first.ids, *inserted))
        ((second,),) = sampler.sample([prompt], grammars=[Grammar.one_of(LABELS)])
    whole = first.then(inserted, second)
    with torch.no_grad():
        scored = score(policies.first, [whole])
    assert scored.logprobs.numpy() == pytest.approx(whole.sampler_logprobs, abs=2e-4)
    assert not scored.allowed_mass[:3].any() and (scored.allowed_mass[3:] < 0).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grammar.of_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (lambda: Grammar.of_schema({"$ref": "#/$defs/missing"}), "not supported"),
        (lambda: Grammar.of_schema({"enum": [f"value {n}" for n in range(20_000)]}), "100,000 characters"),
        (lambda: pattern_grammar(r"(a)\1"), "reply_pattern is not supported"),
        (lambda: pattern_grammar("a" * 10_001), "10,000 characters"),
    ],
)
def test_what_cannot_confine_a_reply_is_refused(make, message):
    with pytest.raises(GrammarError, match=message):
        make()


def test_lines_are_not_repeated_where_the_catalog_is_most_of_the_vocabulary():
    names = [first + second for first in "abcdefghijklmnopqrst" for second in "abcdefghijklmnopqrst"]
    chat = Chat(build_processor(["\n".join(names)], TinyModel(list, 0, vocabulary=700)))
    matcher = chat.grammars.matcher(Grammar.of_lines(names, 3))
    (first,), (second,) = chat.encode("ab\n"), chat.encode("cd\n")
    assert 2 * matcher.allowed.count > len(chat.tokenizer)
    matcher.consume(first)
    assert matcher.allowed.mask(len(chat.tokenizer))[[first, second]].tolist() == [False, True]


def test_lines_are_counted_from_the_end_of_the_thinking(policies):
    chat = policies.first.chat
    matcher = chat.grammars.matcher(replace(Grammar.of_lines(["box", "no"], 2), thinks=True))
    for token in chat.encode("<think>box\nbox\nno\n</think>box\n"):
        assert token in matcher.allowed
        matcher.consume(token)
    assert chat.encode("no")[0] in matcher.allowed and chat.encode("box")[0] not in matcher.allowed
