import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hopgt import reference
from hopgt.checks import FLOAT_DTYPES
from hopgt.ops import edge_attention
from tests.sets.attention_cases import assert_equals_reference, make_inputs, with_gradients
from tests.support import assert_close


def make_case(rows=11, nodes=17, edges=60, shape=(2, 8, 8), embedding="table", skew=2):
    edge_index = (torch.rand(2, edges) ** skew * torch.tensor([[nodes], [rows]])).long()
    features = {"features": 3, "many features": 70}.get(embedding)
    table_rows = {"none": None, "table": (3,), "per edge": (edges,)}.get(embedding, (features,))
    edge_type = torch.randint(3, [edges]) if embedding == "table" else None
    inputs = make_inputs(rows, nodes, *shape, edge_emb=table_rows)
    if features:  # Whole numbers keep the sums off the kink.
        inputs["edge_attr"] = torch.randint(-1, 2, [edges, features]).double()
    return inputs, {"edge_index": edge_index, "edge_type": edge_type}


@given(
    seed=st.integers(0, 2**16),
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 30), st.integers(0, 300)),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40)),
    embedding=st.sampled_from(["none", "table", "per edge", "features", "many features"]),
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
@pytest.mark.parametrize("embedding", ["per edge", "features"])
def test_dtypes(float_device, dtype, embedding):
    inputs, graph = make_case(embedding=embedding)
    assert_equals_reference("edge_attention", inputs, float_device, dtype, **graph)


@pytest.mark.parametrize("embedding", ["none", "table", "per edge", "features"])
@pytest.mark.parametrize(
    ("rows", "nodes", "skew"), [(1, 2000, 1), (3000, 2000, 4), (90, 20_000, 4)]
)
def test_hubs_on_any_number_of_threads(threads, embedding, rows, nodes, skew):
    """Threads copy the gradients of few nodes, and pass those of many round."""
    inputs, graph = make_case(rows, nodes, 60_000, (2, 4, 4), embedding, skew)
    assert_equals_reference("edge_attention", inputs, "cpu", **graph, dropout=0.1)


@pytest.mark.parametrize(("rows", "nodes", "edges"), [(11, 17, 60), (17, 11, 60), (3, 2, 0)])
def test_self_loops(float_device, rows, nodes, edges):
    inputs, graph = make_case(rows, nodes, edges, embedding="none")
    pairs = [(j, i) for j, i in graph["edge_index"].T.tolist() if j != i]
    assert len(pairs) < edges or not edges
    written = torch.tensor(pairs + [(i, i) for i in range(min(rows, nodes))]).T
    graph["self_loops"] = True
    actual = with_gradients(edge_attention, inputs, torch.float64, float_device, **graph)
    expected = with_gradients(
        edge_attention, inputs, torch.float64, float_device, edge_index=written
    )
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11)
    assert_equals_reference("edge_attention", inputs, float_device, **graph, dropout=0.3)


def test_self_loops_and_a_bad_index_on_any_number_of_threads(threads):
    inputs, graph = make_case(900, 800, 100_000, (1, 2, 2), "none", skew=4)
    assert_equals_reference("edge_attention", inputs, "cpu", **graph, self_loops=True, dropout=0.1)
    graph["edge_index"][0, -1] = 800
    with pytest.raises(IndexError, match=r"edge_index\[0\].*got 800"):
        edge_attention(**inputs, **graph)


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("embedding", ["none", "features"])
def test_widths_with_unrolled_kernels(instruction_set, width, embedding):
    inputs, graph = make_case(shape=(3, width, width), embedding=embedding)
    assert_equals_reference("edge_attention", inputs, "cpu", **graph, negative_slope=0.2)


def assert_keys_serve_as_values(inputs, graph, device):
    del inputs["v"]
    actual, expected = (
        with_gradients(lambda f=f, **x: f(**x, v=x["k"]), inputs, dtype, device, **graph)
        for f, dtype in ((edge_attention, torch.float32), (reference.edge_attention, torch.float64))
    )
    for name, value in actual.items():
        assert_close(value, expected[name], name=name)


def test_keys_that_are_also_the_values(float_device):
    assert_keys_serve_as_values(*make_case(), float_device)


@pytest.mark.parametrize("nodes", [300, 20_000])
def test_keys_that_are_also_the_values_on_any_number_of_threads(threads, nodes):
    assert_keys_serve_as_values(*make_case(300, nodes, 30_000), "cpu")


def test_an_infinite_value_stays_infinite(instruction_set):
    zeros, v = torch.zeros(2, 1, 1), torch.tensor([1.0, torch.inf]).view(2, 1, 1)
    z = edge_attention(zeros, zeros, v, zeros[0], torch.tensor([[0, 0, 1], [0, 1, 1]]))
    assert z.flatten().tolist() == [1, torch.inf]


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
        ("self_loops", lambda x: True, ValueError, "edge_type.*self_loops"),
        ("edge_attr", lambda x: torch.ones(60, 3).double(), ValueError, "edge_attr.*both"),
    ],
)
def test_bad_arguments(name, change, error, names):
    inputs, graph = make_case()
    arguments = {**inputs, **graph}
    with pytest.raises(error, match=names):
        edge_attention(**{**arguments, name: change(arguments.get(name))})


@pytest.mark.parametrize("slope", [0, 0.2, 2])
@pytest.mark.parametrize("infinity", [-torch.inf, torch.inf])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinite_key_gives_what_the_reference_does(float_device, sign, infinity, slope):
    k, v = torch.tensor([infinity, 1.0]).view(2, 1, 1), torch.tensor([3.0, 5.0]).view(2, 1, 1)
    arguments = (
        torch.zeros(1, 1, 1),
        k,
        v,
        torch.full((1, 1), float(sign)),
        torch.tensor([[0, 1], [0, 0]]),
    )
    actual = edge_attention(*(x.to(float_device) for x in arguments), negative_slope=slope)
    expected = reference.edge_attention(*arguments, negative_slope=slope)
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)


def test_the_gradient_of_q_over_one_large_set(instruction_set):
    """The documented bound: 1e-5, or 1e-6 √members · |mean| / deviation of the values."""
    members = 100_000
    q, k, att = (
        torch.randint(-8, 9, (1, 1, 16)) / 8,
        torch.randint(-8, 9, (members, 1, 16)) / 8,
        torch.randn(1, 16),
    )
    v, edge_index = torch.rand(members, 1, 16), torch.arange(members) * torch.tensor([[1], [0]])
    for values in v, v - 0.5:
        grads = []
        for attend, dtype in (
            (edge_attention, torch.float32),
            (reference.edge_attention, torch.float64),
        ):
            leaf = q.to(dtype).requires_grad_()
            z = attend(leaf, k.to(dtype), values.to(dtype), att.to(dtype), edge_index)
            grads += torch.autograd.grad(z.sum(), leaf)
        assert_close(
            *grads, max(1e-5, 1e-6 * members**0.5 * float(values.mean().abs() / values.std()))
        )
