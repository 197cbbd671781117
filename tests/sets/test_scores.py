"""`dot_attention` and `gat_attention`. The other two operators test the traversal in depth."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import hopgt
from hopgt.checks import FLOAT_DTYPES
from tests.sets.attention_cases import assert_equals_reference, dense_hops, for_score, make_inputs
from tests.sets.test_edge_attention import make_case
from tests.support import assert_close

NAMES = ["dot_attention", "gat_attention"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("embedding", ["none", "table", "per edge", "features", "many features"])
@pytest.mark.parametrize("shape", [(3, 5, 5), (4, 16, 16)])
def test_edges(float_device, name, embedding, shape):
    inputs, graph = make_case(shape=shape, embedding=embedding)
    if embedding == "many features":
        inputs["edge_emb"] /= 8
    options = {"sets": graph["edge_index"], "edge_type": graph["edge_type"], "dropout": 0.3}
    assert_equals_reference(name, for_score(name, inputs), float_device, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "relations"), [((2, 5, 7), None), ((1, 16, 16), (3,))])
def test_lists_and_bitmaps(float_device, name, shape, relations):
    hops = dense_hops()
    inputs = for_score(name, make_inputs(len(hops), hops.num_nodes, *shape, edge_emb=relations))
    assert_equals_reference(name, inputs, float_device, sets=hops, dropout=0.2 * bool(relations))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("nodes", [2000, 20_000])
def test_hubs_on_any_number_of_threads(threads, name, nodes):
    inputs, graph = make_case(90, nodes, 60_000, (2, 4, 4), "none", skew=3)
    inputs = for_score(name, inputs)
    assert_equals_reference(name, inputs, "cpu", sets=graph["edge_index"], dropout=0.1)
    edge_index = torch.randint(nodes, (2, 8 * nodes))
    hops = hopgt.hop_partition(edge_index, 4, num_nodes=nodes, targets=torch.arange(90))
    assert_equals_reference(name, inputs, "cpu", sets=hops)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(float_device, name, dtype):
    inputs, graph = make_case(embedding="per edge")
    inputs = for_score(name, inputs)
    assert_equals_reference(name, inputs, float_device, dtype, sets=graph["edge_index"])


@pytest.mark.parametrize("scale", [None, 0.0, -0.7])
def test_dot_attention_is_torchs_under_a_mask(float_device, scale):
    hops = dense_hops()
    q, k, v = (torch.randn(rows, 2, 8) for rows in (len(hops), *[hops.num_nodes] * 2))
    z = hopgt.dot_attention(*(x.to(float_device) for x in (q, k, v, hops)), scale=scale)
    mask = torch.zeros(len(hops), hops.num_nodes, dtype=torch.bool)
    for row in range(len(hops)):
        mask[row, hops.neighbors(row, 2)] = True
    by_head = (x.double().transpose(0, 1) for x in (q, k, v))
    expected = scaled_dot_product_attention(*by_head, mask, scale=scale)
    assert_close(z[:, 2], expected.transpose(0, 1))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("where", "value"), [("k", torch.nan), ("k", 1e15), ("v", torch.inf)])
def test_one_bad_number_spoils_only_its_sets(float_device, name, where, value):
    hops = dense_hops().to(float_device)
    inputs = for_score(name, make_inputs(len(hops), hops.num_nodes, 1, 4, 4))
    inputs = {key: x.to(float_device, torch.float32) for key, x in inputs.items()}
    inputs[where][5].view(-1)[0] = value
    actual, expected = (getattr(m, name)(**inputs, sets=hops) for m in (hopgt.ops, hopgt.reference))
    torch.testing.assert_close(actual.isfinite(), expected.isfinite())
    assert_close(actual[actual.isfinite()], expected[actual.isfinite()])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": torch.ones(3, 2, 5)}, ValueError, "k to have shape"),
        ({"scale": torch.nan}, ValueError, "scale"),
        (
            {"edge_emb": torch.ones(1, 2, 4), "v": torch.ones(3, 2, 1)},
            ValueError,
            "v to have shape",
        ),
        ({"sets": torch.tensor([[0], [3]])}, IndexError, r"edge_index\[1\]"),
        ({"sets": None}, TypeError, "edge_index"),
    ],
)
def test_bad_input(change, error, message):
    good = dict.fromkeys("qkv", torch.ones(3, 2, 4)) | {"sets": torch.tensor([[0], [1]])}
    with pytest.raises(error, match=message):
        hopgt.dot_attention(**good | change)
