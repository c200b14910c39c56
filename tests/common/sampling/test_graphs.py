"""`engine=graphs`. Without a GPU, Triton is interpreted and a graph is a recording (`make test-graphs`)."""

import json
import os
import subprocess
import sys
from pathlib import Path

import contract
import kit
import numpy as np
import pytest
import torch
import trees
from grpo_recipes.common.grammar import Grammar, pattern_grammar
from grpo_recipes.common.samples import Prompt, Sample, user
from grpo_recipes.common.sampling.decoding import prefix_cache
from grpo_recipes.common.sampling.decoding.eager import EagerDecoder
from grpo_recipes.common.sampling.decoding.engine import LocalEngine, generate
from grpo_recipes.common.sampling.generation import Request, Sampling
from grpo_recipes.common.sampling.graph_probe import graph_decoder
from grpo_recipes.common.scoring.score import score
from grpo_recipes.common.settings import Settings
from pausing import check_pausing
from recorded_graph import RecordedGraph, triton_launches
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.graphs
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def graphs(monkeypatch):
    """The decoder's module."""
    from grpo_recipes.common.sampling.decoding import graphs

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(RecordedGraph, "captured", [])
    if DEVICE == "cpu":
        monkeypatch.setattr(graphs, "capture", RecordedGraph)
    return graphs


def random_requests(chat, seed, count=6):
    """The prompts of a random tree, some of them several times."""
    draw, prompts = np.random.default_rng(seed), [s.prompt for s in trees.random_samples(chat, seed, count)]
    return [Request(prompt, draw.integers(2**30)) for prompt in prompts for _ in range(draw.integers(1, 3))]


def assert_same(actual, expected):
    assert [(c.ids, c.truncated) for c in actual] == [(c.ids, c.truncated) for c in expected]
    for completion, other in zip(actual, expected, strict=True):
        assert completion.logprobs == pytest.approx(other.logprobs, abs=5e-4)
        assert completion.entropies == pytest.approx(other.entropies, abs=5e-4)


def sampler_gap(network, requests, completions):
    samples = [Sample(r.prompt, c.ids, [True] * len(c.ids)) for r, c in zip(requests, completions, strict=True)]
    with torch.no_grad():
        scored = score(network, samples).logprobs.cpu()
    return (scored - torch.tensor([logprob for c in completions for logprob in c.logprobs])).abs().mean()


@pytest.mark.parametrize("rule", [{}, {"window": 70}, {"sinks": True, "window": 3}, {"cap": 0.5}])
@pytest.mark.parametrize(("heads", "key_heads", "key_size", "value_size"), [(6, 2, 32, 32), (3, 3, 24, 40)])
def test_attention_over_the_table_equals_its_formula(heads, key_heads, key_size, value_size, rule):
    from grpo_recipes.common.kernels.gpu.attention import paged_attention

    torch.manual_seed(0)
    query, keys = torch.randn(3, heads, key_size), torch.randn(300, key_heads, key_size)
    values, table = torch.randn(300, key_heads, value_size), torch.randint(1, 300, (4, 200), dtype=torch.int32)
    keys[0] = values[0] = torch.nan  # A slot that nothing has written.
    places, lengths = torch.tensor([2, 0, 3]), torch.tensor([1, 200, 65])
    sinks, window, cap = torch.randn(heads) if "sinks" in rule else None, rule.get("window"), rule.get("cap")
    tensors = (x.to(DEVICE) for x in (query, keys, values, table, places, lengths))
    actual = paged_attention(*tensors, 0.3, window, sinks if sinks is None else sinks.to(DEVICE), cap).cpu()
    for row, (place, length) in enumerate(zip(places, lengths, strict=True)):
        slots = table[place, :length][-(window or length) :]
        key, value = (x[slots].double().repeat_interleave(heads // key_heads, 1) for x in (keys, values))
        scores = 0.3 * torch.einsum("hd,thd->ht", query[row].double(), key)
        scores = cap * (scores / cap).tanh() if cap else scores
        weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(1)[:, : len(slots)]
        kit.assert_close(actual[row].double(), torch.einsum("ht,thd->hd", weights, value), 1e-5)


FAMILIES = ["llama", "qwen2", "qwen3", "idefics3", "qwen3_vl", "gemma2", "gemma4_text", "qwen3_5_text", "lfm2"]
SAMPLINGS = [
    Sampling(5, stop=trees.LETTERS),
    Sampling(5, temperature=0.7, top_p=0.8, stop=trees.LETTERS),
    Sampling(5, temperature=0, min_new_tokens=2),
    Sampling(5, top_k=4, stop=trees.LETTERS),
]


@pytest.mark.parametrize(("name", "lora"), [*((name, False) for name in FAMILIES), ("qwen2", True), ("gemma2", True)])
def test_a_random_tree_draws_what_the_eager_decoder_does(graphs, name, lora):
    network, seed = kit.network_of(name, lora, DEVICE), FAMILIES.index(name) + lora
    network.chat.stop_ids = set(range(10, 60))
    requests, sampling = random_requests(network.chat, seed, 4), SAMPLINGS[seed % len(SAMPLINGS)]
    drawn = generate(network, requests, sampling, 4, graphs.GraphDecoder(network, 4))
    assert_same(drawn, generate(network, requests, sampling, 64))


def test_confined_rows_draw_what_the_eager_decoder_does(graphs):
    network = kit.network_of("llama", device=DEVICE)
    grammars = [Grammar.one_of(["box 1", "box 2", "no"]), pattern_grammar("is [ab], or [0-9]"), None]
    prompt = network.chat.prompt([user("The sum")])
    requests = [Request(prompt, seed, grammar) for seed, grammar in enumerate(grammars * 2)]
    actual = generate(network, requests, Sampling(12), 8, graphs.GraphDecoder(network, 8))
    assert_same(actual, generate(network, requests, Sampling(12), 8))


def test_sinks_draw_what_the_eager_decoder_does(graphs, monkeypatch):
    """Not captured: in float32, this family's experts read their routing on the host."""
    monkeypatch.setattr(graphs, "capture", lambda step, *_: step)
    network = kit.network_of("gpt_oss", device=DEVICE)
    requests = random_requests(network.chat, 0, 3)
    drawn = generate(network, requests, Sampling(4), 8, graphs.GraphDecoder(network, 8))
    assert_same(drawn, generate(network, requests, Sampling(4), 64))


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_rows_share_a_prefix_and_a_later_turn_finds_its_history(graphs, name):
    network = kit.network_of(name, device=DEVICE)
    decoder, prompt = graphs.GraphDecoder(network, 4), Prompt(tuple(range(10, 40)))
    first = generate(network, [Request(prompt, seed) for seed in range(3)], Sampling(4, min_new_tokens=4), 4, decoder)
    assert decoder.cache.size == 30 + 3 * 4
    later = [Request(prompt.extended([*completion.ids, 50, 51]), 7) for completion in first]
    second = generate(network, later, Sampling(3, min_new_tokens=3), 4, decoder)
    assert decoder.cache.size == 30 + 3 * (4 + 2 + 3)
    assert_same(second, generate(network, later, Sampling(3, min_new_tokens=3), 4))


def test_a_finished_row_s_place_is_refilled_also_when_the_pool_is_full(graphs, monkeypatch):
    monkeypatch.setattr(prefix_cache, "KEPT_TOKENS_PER_ROW", 8)
    network, steps = kit.network_of("llama", device=DEVICE), []
    network.chat.stop_ids = set(range(10, 110))
    requests = [Request(Prompt((10, 11, *range(20 + seed, 26 + seed))), seed) for seed in range(14)]
    decoder, run = graphs.GraphDecoder(network, 4), graphs.GraphDecoder.run
    monkeypatch.setattr(graphs.GraphDecoder, "run", lambda *given: steps.append(1) or run(*given))
    drawn = generate(network, requests, Sampling(8), 4, decoder)
    assert_same(drawn, generate(network, requests, Sampling(8), 64))
    lengths = [len(completion.ids) for completion in drawn]
    assert len(steps) < sum(max(lengths[start : start + 4]) for start in range(0, 14, 4))
    assert decoder.cache.size < 14 * 6


@pytest.mark.parametrize(("name", "lora"), [("qwen2", False), ("qwen3", True), ("gemma3_text", False)])
def test_in_bfloat16_a_graph_follows_the_weights_without_another_capture(graphs, name, lora):
    network = kit.network_of(name, lora, DEVICE, bfloat16=True)
    decoder, requests = graphs.GraphDecoder(network, 2), [Request(p, 0) for p in kit.prompts_for(network.chat)]
    before = generate(network, requests, Sampling(4), 2, decoder)
    captured = dict(decoder._graphs)
    assert sampler_gap(network, requests, before) < 0.03
    for weight in network.module.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1 * weight.requires_grad)
    decoder.reset()
    after = generate(network, requests, Sampling(4), 2, decoder)
    assert sampler_gap(network, requests, after) < 0.03 < 0.2 < sampler_gap(network, requests, before)
    assert all(decoder._graphs[shape] is graph for shape, graph in captured.items())


def test_weights_that_have_moved_are_captured_again(graphs):
    network = kit.network_of("llama", device=DEVICE)
    decoder, requests = graphs.GraphDecoder(network, 2), [Request(Prompt((10, 11, 12)), 0)]
    generate(network, requests, Sampling(3), 2, decoder)
    for weight in network.module.parameters():
        weight.data = 1.5 * weight.data
    decoder.reset()
    assert_same(generate(network, requests, Sampling(3), 2, decoder), generate(network, requests, Sampling(3), 2))


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_each_adapter_has_its_own_graph_on_one_base(graphs, models, quantize):
    settings = Settings(lora_rank=2, quantize=quantize, dtype="float32")
    policies = kit.load_policies(models("qwen2"), settings, {"first": True, "second": True})
    kit.shake_adapters(policies)
    engine, eager = LocalEngine(policies, 2, choose=graph_decoder), LocalEngine(policies, 2)
    assert all(isinstance(decoder, graphs.GraphDecoder) for decoder in engine.decoders.values())
    requests, drawn = [Request(Prompt((10, 11, 12)), 0)], {}
    with engine.session():
        for policy in ("first", "second", "first"):
            drawn[policy] = engine.generate(requests, Sampling(3), policy)
            assert_same(drawn[policy], eager.generate(requests, Sampling(3), policy))
    assert drawn["first"] != drawn["second"]


class Transfers(TorchDispatchMode):
    """Counts what would bring a value from the device to the host."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output, aten = function(*args, **kwargs or {}), torch.ops.aten
        reads = function.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.is_nonzero, aten.equal)
        self.count += args[0].is_cuda and (reads or output.is_cpu) if reads or function is aten._to_copy.default else 0
        return output


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "lora"), [("qwen2", False), ("qwen3", True), ("gemma2", False), ("lfm2", False)])
def test_the_host_reads_once_between_steps_and_never_within_one(graphs, monkeypatch, name, lora):
    network, transfers, marks = kit.network_of(name, lora, "cuda"), Transfers(), []
    network.chat.stop_ids = set(range(10, 60))

    def marked(step):
        marks.append(transfers.count)
        output = step()
        marks.append(transfers.count)
        return output

    monkeypatch.setattr(graphs, "capture", lambda step, *_: lambda: marked(step))
    with transfers, triton_launches(lambda launch: None):
        generate(network, random_requests(network.chat, 0), SAMPLINGS[1], 4, graphs.GraphDecoder(network, 4))
    assert len(marks) > 10 and set(np.diff(marks)[::2]) == {0} and set(np.diff(marks)[1::2]) == {1}


@pytest.mark.skipif(DEVICE != "cpu", reason="counts the kernels of a recording")
@pytest.mark.parametrize(("lora", "most"), [(False, 15), (True, 23)])
def test_a_fused_layer_takes_few_kernels(graphs, lora, most):
    network = kit.network_of("qwen2", lora, bfloat16=True)
    for layers in (2, 1):
        network.decoder.config.num_hidden_layers = layers
        generate(network, [Request(Prompt((10, 11)), 0)], Sampling(1), 1, graphs.GraphDecoder(network, 1))
    two, one = (len(graph.kernels) for graph in RecordedGraph.captured)
    assert 0 < two - one <= most + 4  # A CPU also casts attention's three inputs and its output.


@pytest.mark.parametrize(("name", "lora"), [("qwen2_5_vl", False), ("gemma3_text", True)])
def test_the_probe_passes_and_leaves_weights_and_random_state_alone(graphs, name, lora):
    network = kit.network_of(name, lora, DEVICE, bfloat16=True)
    weights, state = [weight.clone() for weight in network.module.parameters()], torch.get_rng_state()
    assert graph_decoder(network) is graphs.GraphDecoder
    assert all(map(torch.equal, weights, network.module.parameters())) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "notice"),
    [("stale", "does not follow a change"), ("window", "decoded tokens differ"), ("wait", "under CUDA graphs (")],
)
def test_what_fails_the_probe_takes_the_eager_decoder_with_a_notice(graphs, monkeypatch, notices, fault, notice):
    network = kit.network_of("mistral" if fault == "window" else "qwen2", fault == "stale", DEVICE)
    refresh, attend = graphs.StaticWeights.refresh, graphs._PagedAttention.attend
    if fault == "stale":
        monkeypatch.setattr(graphs.StaticWeights, "refresh", lambda self: not self.forwards and refresh(self))
    elif fault == "window":
        monkeypatch.setattr(
            graphs._PagedAttention, "attend", lambda *given: attend(*given[:-1], given[-1]._replace(window=None))
        )
    else:
        network.decoder.norm.register_forward_hook(lambda _, __, output: output * (output.sum().item() != 0))
    assert graph_decoder(network) is EagerDecoder and notice in notices.text


def test_a_large_sampler_gap_in_training_ends_the_graphs(graphs, models, notices):
    engine = LocalEngine(kit.load_policies(models()), 2, choose=lambda network: graphs.GraphDecoder)
    engine.check_gap(0.02)
    assert isinstance(engine.decoders["default"], graphs.GraphDecoder)
    engine.check_gap(0.6)
    assert isinstance(engine.decoders["default"], EagerDecoder) and "sampler_gap is 0.60" in notices.text


def test_training_evaluating_and_predicting_use_the_graphs(graphs, cli, models, monkeypatch):
    steps, run = [], graphs.GraphDecoder.run
    monkeypatch.setattr(graphs.GraphDecoder, "run", lambda *given: steps.append(given[0].rows) or run(*given))
    rows = kit.write_jsonl("rows.jsonl", [{"question": f"Add {n} and 1.", "answer": str(n + 1)} for n in range(4)])
    Path("reward.py").write_text(
        "def place(completions, **_):\n    return [float(n) for n in range(len(completions))]\n"
    )
    train = ("train", "grpo", "--preset", "tiny", "--model", models(), "--data", rows, "--reward", "reward.py:place")
    small = {"steps": 2, "problems": 1, "group_size": 3, "max_new_tokens": 3, "sample_rows": 5, "dtype": "float32"}
    for engine in ("local", "graphs"):
        cli(*train, "--out", engine, *kit.sets(engine=engine, **small))
        assert (5 in steps) == (engine == "graphs")
    for eager, graphed in zip(contract.history("local"), contract.history("graphs"), strict=True):
        assert graphed["entropy"] == pytest.approx(eager["entropy"], abs=1e-3) and graphed["sampler_gap"] < 1e-4
    for command in (("eval", "grpo"), ("predict", "grpo", "--data", rows, "--out", "out.jsonl")):
        steps.clear()
        cli(*command, "--run", "graphs")
        assert 5 in steps


def test_the_drop_in_takes_them_when_asked(graphs, models, tmp_path):
    from datasets import Dataset
    from grpo_recipes import GRPOTrainer
    from trl import GRPOConfig

    written = {"local": [], "graphs": []}
    for engine, texts in written.items():
        sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 3, "max_steps": 2}
        config = GRPOConfig(str(tmp_path), use_cpu=DEVICE == "cpu", bf16=False, learning_rate=1e-2, **sizes)
        trainer = GRPOTrainer(
            models(),
            lambda completions, texts=texts, **_: texts.extend(completions) or [1.0, 0.0] * 2,
            config,
            Dataset.from_dict({"prompt": ["The sum", "Step by", "then give", "the final"]}),
            engine=engine,
        )
        trainer.train()
    assert trainer._graphs._graphs and len(texts) == 8 and written["graphs"] == written["local"]


@pytest.mark.skipif(not INTERPRETED, reason="a real GPU compiles them in every other test")
@pytest.mark.parametrize("card", [80, 90])
def test_the_kernels_compile_for_a_card(card, tmp_path):
    script = Path(__file__).parents[2] / "support/compile_kernels.py"
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script, str(card)], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {kernel["name"] for kernel in kernels} == {"_attend", "_join", "_norm", "_gate", "_rotate"}
    assert all(kernel["bytes"] and kernel["shared"] <= 99 * 1024 for kernel in kernels)  # A consumer card's limit.
    assert kernels[0]["mma"]


def test_paused_requests_resume_beside_new_ones(models, graphs):
    check_pausing(kit.load_policies(models()), graphs.GraphDecoder)
