import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hopgt.checks import FLOAT_DTYPES
from hopgt.ops import edge_attention
from tests.attention_cases import assert_equals_reference, make_inputs, with_gradients


def make_case(rows=11, nodes=17, edges=60, shape=(2, 8, 8), embedding="table", skew=2):
    edge_index = (torch.rand(2, edges) ** skew * torch.tensor([[nodes], [rows]])).long()
    table_rows = {"none": None, "table": (3,), "per edge": (edges,)}[embedding]
    edge_type = torch.randint(3, [edges]) if embedding == "table" else None
    inputs = make_inputs(rows, nodes, *shape, edge_emb=table_rows)
    return inputs, {"edge_index": edge_index, "edge_type": edge_type}


@given(
    seed=st.integers(0, 2**16),
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(0, 300)),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40)),
    embedding=st.sampled_from(["none", "table", "per edge"]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    negative_slope=st.sampled_from([0, 0.2]),
    dropout=st.sampled_from([0, 0.5]),
)
def test_random_cases_equal_reference(
    float_device, seed, sizes, shape, embedding, index_dtype, negative_slope, dropout
):
    torch.manual_seed(seed)
    inputs, graph = make_case(*sizes, shape, embedding)
    graph = {name: x.to(index_dtype) for name, x in graph.items() if x is not None}
    options = {**graph, "negative_slope": negative_slope, "dropout": dropout}
    assert_equals_reference("edge_attention", inputs, float_device, **options)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(float_device, dtype):
    inputs, graph = make_case(embedding="per edge")
    assert_equals_reference("edge_attention", inputs, float_device, dtype, **graph)


@pytest.mark.parametrize("embedding", ["none", "table", "per edge"])
@pytest.mark.parametrize(("rows", "skew"), [(1, 1), (3000, 4)])
def test_hubs_on_any_number_of_threads(threads, embedding, rows, skew):
    inputs, graph = make_case(rows, 2000, 60_000, (2, 4, 4), embedding, skew)
    assert_equals_reference("edge_attention", inputs, "cpu", **graph, dropout=0.1)


@pytest.mark.parametrize(("rows", "nodes"), [(0, 0), (3, 0), (0, 3)])
def test_no_nodes(float_device, rows, nodes):
    inputs, graph = make_case(rows, nodes, edges=0)
    assert_equals_reference("edge_attention", inputs, float_device, **graph)


def test_repeated_edges_each_count(float_device):
    zeros = torch.zeros(2, 1, 1, device=float_device)
    v = torch.tensor([3.0, 0.0], device=float_device).view(2, 1, 1)
    edge_index = torch.tensor([[0, 0, 1], [1, 1, 1]], device=float_device)
    z = edge_attention(zeros, zeros, v, zeros[0], edge_index)
    assert z.flatten().tolist() == pytest.approx([0, 2])


def test_gradcheck(float_device):
    inputs, graph = make_case(4, 5, 12, (2, 2, 2), "per edge")
    edge_index = graph["edge_index"].to(float_device)

    def attend(q, k, v, att, edge_emb):
        return edge_attention(q, k, v, att, edge_index, edge_emb=edge_emb, negative_slope=0.2)

    leaves = [x.to(float_device).requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


def test_opcheck():
    _, graph = make_case()
    results = torch.library.opcheck(torch.ops.hopgt.in_edges.default, (*graph.values(), 11, 17, 3))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles():
    inputs, graph = make_case()
    compiled = torch.compile(edge_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    actual = with_gradients(compiled, inputs, torch.float32, "cpu", **graph, dropout=0.2)
    expected = with_gradients(edge_attention, inputs, torch.float32, "cpu", **graph, dropout=0.2)
    assert all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize(
    ("name", "change", "error", "names"),
    [
        ("edge_index", lambda x: x.flip(0), IndexError, r"edge_index\[1\].*\[0, 11\)"),
        ("edge_index", lambda x: x - 1, IndexError, r"edge_index\[0\].*-1"),
        ("edge_index", lambda x: x.T, ValueError, r"edge_index.*\[2, E\]"),
        ("edge_type", lambda x: x + 1, IndexError, r"edge_type.*\[0, 3\).*3"),
        ("edge_type", lambda x: None, ValueError, r"edge_emb.*\[60, 2, 8\]"),
        ("edge_emb", lambda x: None, ValueError, "edge_emb.*edge_type"),
    ],
)
def test_bad_arguments(name, change, error, names):
    inputs, graph = make_case()
    arguments = {**inputs, **graph}
    with pytest.raises(error, match=names):
        edge_attention(**{**arguments, name: change(arguments[name])})
