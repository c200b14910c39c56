"""The compiled kernels against torch, at sizes that end inside a vector, a panel and a block."""

import shutil

import kit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from grpo_recipes.common.kernels import matmul, native, rowwise
from grpo_recipes.common.sampling.decoding import cascade
from grpo_recipes.common.scoring.tree.layout import TokenPath, TokenTree
from trees import assert_equals_the_padded_path, assert_same_draws, engine_for, numbers, random_samples, two_turns

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs a C compiler")


@pytest.fixture(params=["", "-mno-avx512f", "-mno-avx", "clang", "clang -mno-avx512f"])
def built(request, monkeypatch):
    """Each width of vector, and each compiler. Three threads share the work unevenly."""
    compiler, _, flag = request.param.partition("-")
    if flag and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs an x86 CPU")
    if compiler and not shutil.which("clang"):
        pytest.skip("needs clang")
    monkeypatch.setenv("CC", compiler)
    library = native.library.__wrapped__(*[f"-{flag}"] * bool(flag))
    assert library
    monkeypatch.setattr(native, "library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)


def assert_same_gradients(found, expected, inputs):
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    both = (torch.autograd.grad(y, inputs, gradient) for y in (found, expected))
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


def test_products_norms_gates_and_rotations(built):
    for rows, inputs, outputs in [(1, 5, 3), (15, 97, 49), (131, 200, 96)]:
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
        layer = native.Linear(weight, bias)
        torch.testing.assert_close(layer(x[None])[0], F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))
        torch.testing.assert_close(native.Linear(weight, None)(x.T.contiguous().T), x @ weight.T, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(native.norm(x, weight[0], 0.1), torch.rms_norm(x, [inputs], weight[0], 0.1))
        torch.testing.assert_close(native.gate(torch.cat([50 * x, x], 1)), F.silu(50 * x) * x)
    x, (cos, sin) = torch.randn(40, 7, 6)[:, 2:5].requires_grad_(), torch.randn(2, 40, 1, 6)
    assert_same_gradients(rowwise.rotate(x, cos, sin), x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin, x)
    with pytest.raises(ValueError, match="200 inputs"):
        layer(torch.zeros(2, 199))


@pytest.mark.parametrize(("rows", "inputs", "outputs", "rank"), [(1, 2, 3, 1), (15, 98, 49, 16), (131, 400, 96, 100)])
def test_a_weight_that_fits_bfloat16_takes_half_the_bytes_and_loses_nothing(built, rows, inputs, outputs, rank):
    x, a, b = torch.randn(rows, inputs), torch.randn(rank, inputs), torch.randn(outputs, rank) / 100
    weight = torch.randn(outputs + 1, inputs).bfloat16().float()
    weight[-1, -1] = 1 + 2**-10
    narrow, wide = native.Linear(weight[:-1], None), native.Linear(weight, None)
    assert [layer.arrays[0].shape[1] for layer in (narrow, wide)] == [inputs // 2, inputs]
    assert torch.equal(narrow(x), wide(x)[:, :-1])
    torch.testing.assert_close(narrow.adapted(a, b)(x), x @ (weight[:-1] + b @ a).T, atol=2e-4, rtol=1e-5)


needs_tiles = pytest.mark.skipif(
    not native.takes_weight(torch.zeros(32, 32), torch.bfloat16), reason="needs a CPU that multiplies in bfloat16"
)


@needs_tiles
@pytest.mark.parametrize(("rows", "inputs", "outputs", "rank"), [(1, 32, 3, 4), (17, 96, 49, 32), (131, 224, 96, 48)])
def test_products_in_bfloat16_keep_an_adapter_that_merging_would_round_away(rows, inputs, outputs, rank):
    torch.manual_seed(0)
    shapes = ((rows, inputs), (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank))
    x, weight, bias, a, b = (torch.randn(shape).bfloat16().float() for shape in shapes)
    layer, b = native.Linear(weight.bfloat16(), bias), b / 2**14
    torch.testing.assert_close(layer(x), F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)
    added = (x @ a.T).bfloat16().float() @ b.T
    torch.testing.assert_close(layer.adapted(a, b)(x) - layer(x), added, atol=1e-4, rtol=0.02)


@needs_tiles
def test_in_bfloat16_the_update_reuses_the_sampler_s_products_and_stays_near_float32(monkeypatch):
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    network, exact = (kit.network_of("qwen2", lora=True, bfloat16=half) for half in (True, False))
    samples = two_turns(network, engine_for(network), network.before_update(0))
    kept = network.proj_cache
    assert network.frozen_products
    for found, expected in zip(numbers(network, samples, 10**6), numbers(exact, samples, 10**6), strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm() + 1e-6
    assert len(kept.used) == len(kept.rows) > 0


def test_the_gradients_of_norms_and_gates(built):
    x, other, gain = (torch.randn(*shape, requires_grad=True) for shape in ((41, 37), (41, 37), (37,)))
    gradient = torch.randn(41, 37)
    expected = torch.autograd.grad(torch.rms_norm(x, [37], gain, 0.1), (x, gain), gradient)
    torch.testing.assert_close(native.norm_backward(gradient.clone(), x, gain, 0.1), expected)
    expected = torch.autograd.grad(F.silu(x) * other, (x, other), gradient)
    torch.testing.assert_close(native.gate_backward(gradient, torch.cat([x, other], 1)), torch.cat(expected, 1))


@pytest.mark.parametrize(
    ("group", "size", "window", "held"), [(1, 16, None, 0), (3, 64, 70, 0), (7, 80, 3, 9), (2, 48, None, 9)]
)
def test_attention_on_a_tree_equals_a_mask_of_ancestors(built, group, size, window, held):
    draw, sequences = np.random.default_rng(0), [np.arange(150)]
    for _ in range(25):
        stem = sequences[draw.integers(len(sequences))]
        sequences.append(
            np.append(stem[: draw.integers(10, len(stem) + 1)], draw.integers(0, 9, draw.choice([1, 2, 30])))
        )
    tree = TokenTree(
        [TokenPath(ids, np.arange(len(ids))) for ids in sequences], [np.arange(held)] * len(sequences), held
    )
    visible = torch.zeros(tree.end, tree.end, dtype=torch.bool)
    for slots in tree.slots:
        for depth, slot in enumerate(slots):
            visible[slot, slots[: depth + 1][-(window or 1000) :]] = True
    shapes = ((len(tree), 2 * group, size), (tree.end, 2, size), (tree.end, 2, size))
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    by_head = (x.transpose(0, 1) for x in inputs)
    expected = F.scaled_dot_product_attention(*by_head, visible[held:], scale=0.3, enable_gqa=True).transpose(0, 1)
    assert_same_gradients(native.OnTree.apply(*inputs, tree.ancestry, window, 0.3), expected, inputs)


def test_attention_reads_each_lane_s_spans_and_keeps_the_new_token(built):
    shared = native.KVStore(
        *3 * torch.randn(2, 2, 2, 300, 32), torch.tensor([[1, 0, 300], [0, 7, 140], [0, 9, 2]]).numpy()
    )
    generated = native.KVStore(
        *torch.randn(2, 3, 2, 8, 32), torch.tensor([[sequence, sequence, 5] for sequence in range(3)]).numpy()
    )
    query, key, value = torch.randn(3, 10, 32).split([6, 2, 2], 1)
    found = native.attend(query, key, value, native.KVTable([shared, generated]), 0.5)
    assert torch.equal(generated.keys[:, :, 4], key) and torch.equal(generated.values[:, :, 4], value)
    for sequence in range(3):
        seen = [(store, *store.spans[sequence]) for store in (shared, generated)]
        keys, values = (torch.cat([store[i][part, :, a:b] for store, part, a, b in seen], 1) for i in (0, 1))
        expected = F.scaled_dot_product_attention(query[sequence, :, None], keys, values, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(found[sequence], expected[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma3_text"])
def test_a_machine_without_the_compiler_draws_and_learns_the_same(monkeypatch, name):
    monkeypatch.setattr(cascade, "LEVEL_TOKENS", 0)
    network, calls, table = kit.network_of(name), [], native.KVTable
    for key, weight in network.module.named_parameters():
        if "norm" in key or "bias" in key:
            weight.data += torch.linspace(-0.3, 0.3, weight.numel()).roll(len(key))
    monkeypatch.setattr(native, "KVTable", lambda stores: calls.append(len(stores)) or table(stores))
    drawn = two_turns(network, engine_for(network))
    assert max(calls) == 3
    monkeypatch.setenv("CC", "no-such-compiler")
    assert native.library.__wrapped__() is None
    monkeypatch.setattr(native, "library", lambda: None)
    assert_same_draws(drawn, two_turns(network, engine_for(network)))
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    monkeypatch.setattr(matmul, "FEWEST_ROWS", 0)
    monkeypatch.setattr(matmul, "_blas_is_slower", lambda: True)
    assert_same_draws(drawn, two_turns(network, engine_for(network)))
    for budget in (16, 10**6):
        assert_equals_the_padded_path(network, random_samples(network.chat, 4, count=11), budget)
