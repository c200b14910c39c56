"""The distillation term: against TRL's trainer, by hand, and as a teacher with another template reads a sample."""

import families
import kit
import pytest
import torch
from datasets import Dataset
from grpo_recipes.common.grammar import Grammar
from grpo_recipes.common.metrics import Tally
from grpo_recipes.common.samples import Group, Message, Sample, assistant, user
from grpo_recipes.common.sampling.decoding.engine import LocalEngine
from grpo_recipes.common.sampling.generation import Sampler, Sampling
from grpo_recipes.common.sampling.policies import load_teacher
from grpo_recipes.common.scoring import frozen
from grpo_recipes.common.scoring.rerendering import rerendered
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.common.training import lag
from grpo_recipes.common.training.update import Updater
from grpo_recipes.common.weights.loading import load_model
from torch.nn.utils.rnn import pad_sequence
from trl import DistillationConfig, DistillationTrainer

OTHER_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|system|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
"""Its turns end in another token than the student's."""


def saved(folder, name="qwen2", template=None, **changes):
    processor, model = families.build(name, hidden_size=96, **changes)
    processor.chat_template = template or processor.chat_template
    for part in (processor, model):
        part.save_pretrained(folder)
    return str(folder)


def distilling(student, teacher, **settings):
    recipe = kit.make_recipe("grpo", distill={"model": teacher}, trl={"max_grad_norm": 0}, **settings)
    policies = kit.load_policies(student, recipe.settings)
    policies.teacher = load_teacher(teacher, policies.first.chat, recipe.settings, ["default"])
    return recipe, policies


def backward(recipe, policies, samples):
    """Every term's logged loss, and the gradient."""
    recipe.method.credit(Group("", samples))
    Updater(policies, recipe.settings).backward(samples, recipe.terms(Step()), tally := Tally())
    return tally.result(), kit.gradient(policies)


def logprobs(model, sample):
    """[generated tokens, vocabulary], from the model's stock forward pass."""
    logits = model(torch.tensor([[*sample.prompt.ids, *sample.ids]])).logits[0, len(sample.prompt.ids) - 1 : -1]
    return logits[torch.tensor(sample.mask)].log_softmax(-1)


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def unrewarded(chat, temperature=1.0):
    samples = [sample for group in kit.rollouts(chat, temperature=temperature) for sample in group.samples]
    for sample in samples:
        sample.reward, sample.mask = None, [place != 2 for place in range(len(sample.ids))]
    return samples


@pytest.mark.parametrize(
    ("student", "teacher", "settings"),
    [
        ("llama", "qwen2", {}),
        ("llama", "qwen2", {"fast": False}),
        ("llama", "granite", {"temperature": 0.7, "pack_tokens": 12}),
        ("cohere", "gemma2", {"pack_tokens": 30}),
    ],
)
def test_loss_and_gradient_equal_trl_s_distillation_trainer(models, tmp_path, monkeypatch, student, teacher, settings):
    monkeypatch.setattr(frozen, "KEPT_VALUES", 96 * 60)  # The teacher then reads a few packs at a time.
    teacher = saved(tmp_path / "teacher", teacher)
    recipe, policies = distilling(models(student), teacher, **settings)
    samples = unrewarded(policies.first.chat, recipe.settings.temperature)
    losses, gradient = backward(recipe, policies, samples)

    config = DistillationConfig(
        str(tmp_path), beta=1.0, temperature=recipe.settings.temperature, use_cpu=True, bf16=False, report_to="none"
    )
    config.gradient_checkpointing = False
    rows = Dataset.from_dict({"prompt": ["a"]})
    stock = DistillationTrainer(models(student), teacher_model=teacher, args=config, train_dataset=rows)

    def padded(rows, side="right"):
        return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, padding_side=side)

    inputs = {
        "prompt_ids": padded([s.prompt.ids for s in samples], "left"),
        "prompt_mask": padded([[1] * len(s.prompt.ids) for s in samples], "left"),
        "completion_ids": padded([s.ids for s in samples]),
        "completion_mask": padded([[1] * len(s.ids) for s in samples]),
        "tool_mask": padded([s.mask for s in samples]),
    }
    loss = stock.compute_loss(stock.model.train(), inputs)
    loss.backward()
    assert losses["loss/distill"] == pytest.approx(loss.item(), rel=1e-4)
    kit.assert_close(gradient, torch.cat([p.grad.flatten() for p in stock.model.parameters()]))


def test_a_teacher_off_the_tree_and_with_a_padded_head_gives_the_same(models, tmp_path):
    size = len(families.build_tokenizer())
    recipe, policies = distilling(models(), teacher := saved(tmp_path, vocab_size=size + 22))
    samples, teacher_model = unrewarded(policies.first.chat), load_model(teacher, recipe.settings)
    with torch.no_grad():
        pairs = [(logprobs(policies.first.module, s), logprobs(teacher_model, s)[:, :size]) for s in samples]
    expected = torch.cat([kl(ours, theirs.log_softmax(-1)) for ours, theirs in pairs]).mean().item()
    losses, gradient = backward(recipe, policies, samples)
    with policies.teacher.network("default") as network:
        network.shares = False
    off_tree = backward(recipe, policies, samples)
    assert [losses["loss/distill"], off_tree[0]["loss/distill"]] == pytest.approx([expected] * 2, rel=1e-4)
    kit.assert_close(off_tree[1], gradient)


def test_it_adds_to_a_method_s_loss_beside_that_method_s_own_reference(models, tmp_path):
    teacher, found = saved(tmp_path), []
    for weight, anchor, rewarded in ((0.5, 0.3, True), (1, 0, False), (0, 0.3, True)):
        distill = {"model": teacher, "weight": weight}
        recipe = kit.make_recipe("spine", distill=distill, kl_weight=anchor, lora_rank=2, band="off", pack_tokens=20)
        policies = kit.load_policies(models(), recipe.settings)
        policies.teacher = load_teacher(teacher, policies.first.chat, recipe.settings, ["default"])
        kit.shake_adapters(policies)
        groups = kit.rollouts(policies.first.chat)
        for sample in (sample for group in groups for sample in group.samples):
            sample.prescore, sample.reward = True, sample.reward if rewarded else None
        found.append(kit.recipe_gradient(recipe, policies, groups)[1])
    kit.assert_close(found[0], 0.5 * found[1] + found[2], 1e-3)


def dialogue(chat, first="The sum"):
    replies = [assistant("is the answer"), user("Step by step"), assistant("then the result")]
    return chat.demonstration([user(first), *replies])


def test_a_teacher_reads_every_turn_in_its_own_template_and_ends_turns_in_its_own_token(models, tmp_path):
    recipe, policies = distilling(models(), teacher := saved(tmp_path, template=OTHER_TEMPLATE))
    student = policies.first.chat
    with policies.teacher.network("default") as network:
        chat = network.chat
    sample, expected = dialogue(student), dialogue(chat, "Be brief. The sum")
    sample.teacher_prompt = [user("Be brief. The sum")]
    read = rerendered(sample, student, chat)
    assert chat.end_id != student.end_id
    assert (read.prompt, read.ids, read.mask) == (expected.prompt, expected.ids, expected.mask)

    order = list(range(len(student.tokenizer)))
    order[chat.end_id], order[student.end_id] = student.end_id, chat.end_id
    with torch.no_grad():
        theirs = logprobs(load_model(teacher, recipe.settings), expected)[:, order]
        by_hand = kl(logprobs(policies.first.module, sample), theirs).mean().item()
    assert backward(recipe, policies, [sample])[0]["loss/distill"] == pytest.approx(by_hand, rel=1e-4)


def test_a_branch_s_earlier_turns_are_in_the_teacher_s_template_too():
    student, tokenizer = Chat(families.build_tokenizer()), families.build_tokenizer()
    tokenizer.chat_template = OTHER_TEMPLATE
    teacher = Chat(tokenizer)

    def branch(chat):
        first = chat.reply(chat.prompt([user("The sum")]), "is")
        return chat.reply(first.context(chat.next_turn(first, user("Step"))), "the result")

    read, expected = rerendered(branch(student), student, teacher), branch(teacher)
    assert [*read.prompt.ids, *read.ids] == [*expected.prompt.ids, *expected.ids]
    assert read.generated == expected.generated


def test_the_reply_starts_inside_a_thinking_block_for_both_models_or_for_neither():
    plain, tokenizer = Chat(families.build_tokenizer()), families.build_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}<think>\n{% endif %}"
    thinking = Chat(tokenizer)
    for student, teacher in ((plain, thinking), (thinking, plain), (thinking, thinking)):
        sample = student.reply(student.prompt([user("The sum")]), "is")
        assert rerendered(sample, student, teacher).prompt == sample.prompt


def test_confined_samples_are_compared_on_the_allowed_tokens_and_still_teach_the_format(models, tmp_path):
    recipe, policies = distilling(models(), teacher := saved(tmp_path), grammar_weight=1)
    chat, grammar = policies.first.chat, Grammar.one_of(["the sum", "the result", "Step"])
    sampler = Sampler(LocalEngine(policies, 8), chat, Sampling(16))
    (samples,) = sampler.sample([chat.prompt([user("The")])], 6, grammars=[grammar])
    losses, gradient = backward(recipe, policies, samples)

    teacher_model, terms = load_model(teacher, recipe.settings).requires_grad_(False), []
    for sample in samples:
        sets = chat.grammars.allowed_at(grammar, tuple(sample.ids))
        for ours, theirs, allowed in zip(
            logprobs(policies.first.module, sample), logprobs(teacher_model, sample), sets, strict=True
        ):
            mask = torch.from_numpy(allowed.mask(len(ours)))
            divergence = kl(ours[mask].log_softmax(-1), theirs[mask].log_softmax(-1))
            terms.append(torch.stack([divergence, -ours[mask].logsumexp(-1)]))
    expected = torch.stack(terms).mean(0)
    expected.sum().backward()
    assert [losses["loss/distill"], losses["loss/format"]] == pytest.approx(expected.tolist(), rel=1e-4)
    kit.assert_close(gradient, kit.gradient(policies))


def test_a_teacher_expands_images_in_its_own_way(models):
    recipe, policies = distilling(models("llava"), models("idefics3"))
    with policies.teacher.network("default") as network:
        chats, networks = (policies.first.chat, network.chat), (policies.first, network)
    ours, theirs = (chat.reply(chat.prompt([user(kit.noise(0), "This?")]), "the sum") for chat in chats)
    assert len(ours.prompt.ids) != len(theirs.prompt.ids)
    found = backward(recipe, policies, [ours])[0]["loss/distill"]
    tables = []
    for network, sample in zip(networks, (ours, theirs), strict=True):
        network.shares = False
        tables.append(kit.score(network, [sample], keep=True).distribution.states[:, :290].log_softmax(-1))
    assert found == pytest.approx(kl(*tables).mean().item(), rel=1e-3)


def test_what_the_teacher_reads_survives_a_lagged_rollout_s_checkpoint():
    chat = Chat(families.build_tokenizer())
    sample = dialogue(chat)
    sample.teacher_prompt = [Message("system", ("Be brief.",)), user("The sum")]
    back: Sample = lag._read(lag._written(sample))
    assert (back.prompt.rendered, back.rendered) == (sample.prompt.rendered, sample.rendered)
    assert back.teacher_prompt == sample.teacher_prompt and back.rendered
