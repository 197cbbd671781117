import pytest
import torch

import hopgt
from hopgt.nn import HopAttention, HopTransformer
from hopgt.nn.dropout import Dropout
from tests.support import assert_close


def typed_hops(num_nodes, num_targets, num_hops=2):
    return hopgt.hop_partition(
        torch.randint(num_nodes, (2, 3 * num_nodes)),
        num_hops,
        targets=torch.randperm(num_nodes)[:num_targets],
        node_type=torch.arange(num_nodes) % 3,
        edge_type=torch.arange(3 * num_nodes) % 4,
    )


def test_hop_attention_follows_its_equation():
    hops, x = typed_hops(20, 6, num_hops=8), torch.randn(20, 8)
    layer = HopAttention(8, heads=2, num_node_types=3)
    expected = torch.zeros(6, 9, 8)
    for i, u in enumerate(hops.targets):
        for hop in range(9):
            members = hops.neighbors(i, hop)
            e = layer.type_emb[u % 3, members % 3]
            hidden = (layer.query(x[u]) + layer.key(x[members])).view(-1, 2, 4) + e
            alpha = (hidden.relu() * layer.att).sum(2, keepdim=True).softmax(0)
            z = (alpha * layer.value(x[members]).view(-1, 2, 4)).sum(0)
            expected[i, hop] = layer.output(z.relu().flatten())
    tokens = layer(x, hops)
    assert_close(tokens, expected)
    assert (hops.counts == 0).any()
    assert not tokens[hops.counts == 0].any()


def test_transformer_equals_torchs_layer_and_the_readout():
    ours = HopTransformer(8, layers=1, heads=2)
    theirs = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, norm_first=True)
    layer, attention = ours.layers[0], theirs.self_attn
    attention.in_proj_weight, attention.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    attention.out_proj, theirs.norm1 = layer.output, layer.norm
    theirs.norm2, theirs.linear1, _, theirs.linear2 = layer.feed_forward
    tokens = torch.randn(5, 4, 8)
    encoded = theirs(tokens)
    assert_close(ours(tokens), encoded[:, 0] + encoded[:, 1:].mean(1))


def test_transformer_takes_one_token_and_no_targets():
    tokens = torch.randn(3, 1, 8)
    assert torch.equal(HopTransformer(8, layers=0)(tokens), tokens[:, 0])
    assert HopTransformer(8)(torch.randn(0, 3, 8)).shape == (0, 8)


@pytest.mark.slow
def test_layers_compile_whole_and_once():
    attention = HopAttention(8, 2, num_node_types=3, num_relations=4)
    transformer = HopTransformer(8, layers=1)

    def layers(x, hops):
        return transformer(attention(x, hops))

    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for num_nodes, num_targets in [(400, 19), (700, 31), (1100, 45)]:
        hops = typed_hops(num_nodes, num_targets, num_hops=4)
        x = torch.randn(num_nodes, 8, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=num_nodes > 400):
            actual, expected = compiled(x, hops), layers(x, hops)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(z.square().sum(), x)[0] for z in (actual, expected)))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="multiple of heads"):
        HopAttention(10, heads=4)
    with pytest.raises(ValueError, match=r"x to have shape \[20, 8\]"):
        HopAttention(8)(torch.randn(19, 8), typed_hops(20, 3))
    with pytest.raises(ValueError, match="tokens to have shape"):
        HopTransformer(8)(torch.randn(3, 8))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_without_bias_and_follows_the_seed(p):
    x, dropout = torch.ones(1001, 999, requires_grad=True), Dropout(p)
    torch.manual_seed(1)
    first, second = dropout(x), dropout(x)
    assert float((first == 0).float().mean()) == pytest.approx(p, abs=3e-3)
    assert float(first.detach().mean()) == pytest.approx(1, abs=2e-2)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(dropout(x), first)
    assert dropout.eval()(x) is x
    assert not Dropout(1.0)(x).any()
