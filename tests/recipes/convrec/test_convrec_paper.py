"""DPO, the controls, ties, and the paper's data and embedder."""

import json
from pathlib import Path

import contract
import kit
import numpy as np
import pytest
import torch
from grpo_recipes.common.data.problems import load_splits
from grpo_recipes.common.system.errors import UserError
from grpo_recipes.common.training.loop import Loop
from grpo_recipes.recipes.convrec import embeddings
from grpo_recipes.recipes.convrec.builtin import tiny
from grpo_recipes.recipes.convrec.data import Dialogue
from grpo_recipes.recipes.convrec.items import Item
from ranking import AMELIE, BIG, ELF, PROBLEM, TOKENS, UP, WORKED, rolled, spans

SMALL = Path(__file__).with_name("small.yaml")


@pytest.mark.parametrize(("variant", "kept"), [("convrec", 1), ("grpo", 0)])
def test_dynamic_sampling_keeps_lists_of_equal_dcg_whose_ranks_differ(models, variant, kept):
    """Hits at ranks 3, 7 and 63 are worth 1/2 + 1/3 + 1/6, as much as one hit at rank 1."""
    targets = tiny.TITLES[:3]
    hits = [{1: targets[0]}, dict(zip((3, 7, 63), targets, strict=True))]
    texts = ["\n".join(titles.get(rank, "a") for rank in range(1, 64)) for titles in hits]
    settings = {"list_length": 63, "group_size": 2, "problems": 1, "dynamic_sampling": 1, "max_new_tokens": 200}
    recipe = kit.make_recipe("convrec", variant=variant, kl_weight=0, **settings)
    policies = kit.load_policies(models(), recipe.settings)
    problem = Dialogue(id="1", dialogue="?", targets=list(map(Item, targets)))
    _, norm, metrics = Loop(recipe, [problem], policies, kit.Scripted(policies.first.chat, iter(texts * 2))).step(0)
    assert metrics["reward"] == pytest.approx(1)
    assert (metrics["groups_kept"], metrics["tied_groups"], norm > 0) == (kept, 1 - kept, kept)


def test_lists_without_hits_are_tied_only_if_their_lengths_earn_the_same():
    full, short = f"{ELF}\n{BIG}\n{AMELIE}", ELF
    assert rolled([full, f"{BIG}\n{ELF}\n{AMELIE}"])[1].tied and not rolled([full, short])[1].tied
    assert rolled([full, short], variant="no-length")[1].tied


def test_credit_reads_nothing_that_is_only_for_display():
    recipe, group = rolled(WORKED)
    expected = [sample.advantages.tolist() for sample in group.samples]
    for sample in group.samples:
        sample.info, sample.label = {}, ""
    recipe.method.credit(group)
    assert [sample.advantages.tolist() for sample in group.samples] == expected


def test_the_control_is_plain_grpo_with_the_method_s_length_shaping():
    recipe, group = rolled(WORKED, TOKENS, "grpo-length")
    assert [advantage for _, advantage in spans(group.samples[0], TOKENS).values()] == [1.0484] * 3 + [0.1]
    assert "grpo-length" in recipe.baselines


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_off_policy_baselines_differ_only_in_their_updates(name):
    once, twice = (kit.make_recipe("convrec", variant=variant).settings for variant in (name, f"{name}-off-policy"))
    assert twice == once.model_copy(update={"updates_per_rollout": 2})


def test_dpo_prefers_the_list_with_the_highest_dcg_and_drops_level_ones():
    recipe, _ = rolled(WORKED, variant="dpo", learning_rate=0.02)
    stage = recipe.method.stages([PROBLEM] * 2)[-1]
    ((chosen, rejected),) = stage.pairs(stage.problems, kit.scripted(iter([*WORKED[::-1], UP, UP, f"{UP}\n{ELF}"])))
    assert (chosen.text, rejected.text) == (WORKED[0], WORKED[2])
    assert (stage.settings.steps, stage.settings.learning_rate) == (recipe.settings.steps, 0.02)


def test_dpo_trains_after_sft(cli, models, monkeypatch):
    """A random model hits nothing, so here a longer list counts as a better one."""
    from grpo_recipes.recipes.convrec.method import RankGRPO

    grade = RankGRPO.grade
    monkeypatch.setattr(
        RankGRPO, "grade", lambda self, s, *rest: (grade(self, s, *rest), setattr(s, "reward", len(s.text)))
    )
    cli("train", "convrec", "--config", SMALL, "--model", models(), "--variant", "dpo", "--out", "run")
    assert [record["stage"] for record in contract.history("run")] == ["sft", "sft", "dpo", "dpo"]
    assert not kit.same_weights("run/stages/sft/model", "run/model")


def test_the_paper_preset_says_how_to_get_its_data_and_reads_the_unpacked_archive(tmp_path):
    from datasets import Dataset

    with pytest.raises(UserError, match=r"Rank-GRPO.*reddit_folder"):
        load_splits(kit.make_recipe("convrec", "paper", reddit_folder=str(tmp_path)))
    for place, said in (("grpo/grpo_dataset/train", "A film?"), ("sft_dataset/test", "Another?")):
        row = {"prompt": [{"role": "user", "content": said}], "groundtruth_with_release_year": [["Up", "2009"]]}
        Dataset.from_list([row]).save_to_disk(tmp_path / place)
    (tmp_path / "gt_catalog.csv").write_text("title,year\nUp,2009\n")
    recipe = kit.make_recipe("convrec", "paper", reddit_folder=str(tmp_path))
    splits = load_splits(recipe)
    assert [problem.dialogue for problem in (*splits.train, *splits.held_out)] == ["A film?", "Another?"]
    metrics = recipe.harness.score(splits.held_out, [{"outputs": [UP]}])
    assert metrics["filtered_recall@5"].value == metrics["popularity_recall@5"].value == 1


def test_the_paper_s_embedder_loads_without_its_own_code(tmp_path):
    """A small model in stella_en_400M_v5's layout: its config entries, its weights' names and its head size."""
    import transformers
    from safetensors.torch import save_file

    shape = {"vocab_size": 290, "hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}
    shape |= {"intermediate_size": 16, "type_vocab_size": 2, "pad_token_id": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    model = transformers.GteModel(transformers.GteConfig(**shape), add_pooling_layer=False).eval()
    model.rotary_emb.inv_freq.copy_((2 * 160_000.0) ** -(torch.arange(0, 64, 2) / 64) / 2 ** (2 / 64))  # NTK, by 2.
    weights, layer = model.state_dict(), "encoder.layer.0"
    stored = {name: value for name, value in weights.items() if name.startswith("embeddings.")}
    parts = {
        "attention.qkv_proj": [f"self_attn.{x}_proj" for x in "qkv"],
        "attention.o_proj": ["self_attn.o_proj"],
        "mlp.up_gate_proj": ["mlp.up_proj", "mlp.gate_proj"],
        "mlp.down_proj": ["mlp.down_proj"],
        "attn_ln": ["post_attention_layernorm"],
        "mlp_ln": ["post_mlp_layernorm"],
    }
    for name, sources in parts.items():
        for kind in ("weight", "bias"):
            if f"layers.0.{sources[0]}.{kind}" in weights:
                stored[f"{layer}.{name}.{kind}"] = torch.cat(
                    [weights[f"layers.0.{source}.{kind}"] for source in sources]
                )
    save_file(stored, tmp_path / "model.safetensors")
    remote = {"AutoConfig": "configuration.NewConfig", "AutoModel": "modeling.NewModel"}
    config = {"model_type": "new", "architectures": ["NewModel"], "auto_map": remote, "pack_qkv": True}
    config |= {"rope_theta": 160000, "rope_scaling": {"type": "ntk", "factor": 2.0}, "position_embedding_type": "rope"}
    config |= {"unpad_inputs": True, "use_memory_efficient_attention": True}
    Path(tmp_path, "config.json").write_text(json.dumps(shape | config))
    tokenizer = kit.build_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path)

    settings = kit.make_recipe("convrec", "paper", demonstrations={"embedder": str(tmp_path)}).settings.demonstrations
    texts = ["The sum", "Step by step, then give the final result of the numbers"]
    with torch.no_grad():
        means = [model(torch.tensor([tokenizer(text)["input_ids"]])).last_hidden_state[0].mean(0) for text in texts]
    expected = np.array([(mean / mean.norm()).numpy() for mean in means])
    assert not settings.embedder_remote_code
    assert embeddings.load_embedder(settings)(texts) == pytest.approx(expected, abs=1e-5)
    Path(tmp_path, "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert embeddings.as_gte(str(tmp_path)) == embeddings.as_gte(str(tmp_path / "absent")) == {}
