"""The compiled kernels against torch, at sizes that end inside a vector, a panel and a block."""

import kit
import pytest
import torch
import torch.nn.functional as F
from grpo_recipes.common.model.decoding import lanes
from grpo_recipes.common.model.kernels import native
from trees import assert_same_draws, engine_for, two_turns

pytestmark = pytest.mark.skipif(native.library() is None, reason="needs GCC")


@pytest.fixture(params=["-march=native", "-mno-avx512f", "-mno-avx"])
def built(request, monkeypatch):
    """Each width of vector."""
    if request.param != "-march=native" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs an x86 CPU")
    monkeypatch.setattr(native, "COMPILE", (*native.COMPILE, request.param))
    library = native.library.__wrapped__()
    assert library
    monkeypatch.setattr(native, "library", lambda: library)
    torch.manual_seed(0)


def test_products_norms_gates_and_rotations(built):
    for rows, inputs, outputs in [(1, 5, 3), (15, 97, 49), (131, 200, 96)]:
        x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
        layer = native.Linear(weight, bias)
        torch.testing.assert_close(layer(x[None])[0], F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)
        assert torch.equal(layer(x)[-1:], layer(x[-1:]))
        torch.testing.assert_close(native.Linear(weight, None)(x.T.contiguous().T), x @ weight.T, atol=1e-4, rtol=1e-5)
        torch.testing.assert_close(native.norm(x, weight[0], 0.1), torch.rms_norm(x, [inputs], weight[0], 0.1))
        torch.testing.assert_close(native.gate(torch.cat([50 * x, x], 1)), F.silu(50 * x) * x)
    x, (cos, sin) = torch.randn(40, 7, 6)[:, 2:5], torch.randn(2, 40, 1, 6)
    torch.testing.assert_close(native.rotate(x, cos, sin), x * cos + torch.cat([-x[..., 3:], x[..., :3]], -1) * sin)
    with pytest.raises(ValueError, match="200 inputs"):
        layer(torch.zeros(2, 199))


def test_attention_reads_each_lane_s_spans_and_keeps_the_new_token(built):
    shared = native.Store(
        *3 * torch.randn(2, 2, 2, 300, 32), torch.tensor([[1, 0, 300], [0, 7, 140], [0, 9, 2]]).numpy()
    )
    own = native.Store(*torch.randn(2, 3, 2, 8, 32), torch.tensor([[lane, lane, 5] for lane in range(3)]).numpy())
    query, key, value = torch.randn(3, 10, 32).split([6, 2, 2], 1)
    found = native.attend(query, key, value, [shared, own], 0.5)
    assert torch.equal(own.keys[:, :, 4], key) and torch.equal(own.values[:, :, 4], value)
    for lane in range(3):
        seen = [(store, *store.spans[lane]) for store in (shared, own)]
        keys, values = (torch.cat([store[i][part, :, a:b] for store, part, a, b in seen], 1) for i in (0, 1))
        expected = F.scaled_dot_product_attention(query[lane, :, None], keys, values, scale=0.5, enable_gqa=True)
        torch.testing.assert_close(found[lane], expected[:, 0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_a_machine_without_the_compiler_draws_the_same(monkeypatch, name):
    monkeypatch.setattr(lanes, "TIER_TOKENS", 0)
    network, calls, attend = kit.network_of(name), [], native.attend
    monkeypatch.setattr(native, "attend", lambda *given: calls.append(len(given[3])) or attend(*given))
    drawn = two_turns(network, engine_for(network))
    assert max(calls) == 3
    monkeypatch.setattr(native, "COMPILE", ("no-such-compiler",))
    assert native.library.__wrapped__() is None
    monkeypatch.setattr(native, "library", lambda: None)
    assert_same_draws(drawn, two_turns(network, engine_for(network)))
