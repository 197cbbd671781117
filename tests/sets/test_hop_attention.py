import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hopgt
from hopgt import hop_attention, hop_partition
from hopgt.checks import FLOAT_DTYPES
from tests import graphs
from tests.sets.attention_cases import (
    assert_equals_reference,
    interpreted,
    make_inputs,
    with_gradients,
)
from tests.support import assert_close, relative_error


def make_case(nodes=None, rows=9, hops=3, degree=4, shape=(2, 8, 8), types=3, relations=4, **extra):
    nodes = nodes or (32 if interpreted() else 150)
    edge_index = graphs.random_edges(nodes, int(degree * nodes), skew=2)
    node_type = torch.randint(max(types, 1), [nodes])
    partition = hop_partition(
        edge_index,
        hops,
        targets=torch.randint(nodes, [rows]),
        node_type=node_type.sort().values if extra.get("sorted_types") else node_type,
        edge_type=torch.randint(max(relations, 1), [edge_index.size(1)]),
    )
    tables = {"type_emb": types and (types, types), "relation_emb": relations and (relations,)}
    return make_inputs(rows, nodes, *shape, **tables), partition


@given(
    seed=st.integers(0, 2**16),
    nodes=st.integers(1, 300),
    rows=st.integers(0, 20),
    hops=st.integers(0, 4),
    degree=st.sampled_from([0, 1.2, 3, 12]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 40)),
    types=st.sampled_from([0, 1, 3]),
    relations=st.sampled_from([0, 4]),
    sorted_types=st.booleans(),
    negative_slope=st.sampled_from([0, 0.2, 1.5, -0.3]),
    dropout=st.sampled_from([0, 0.3]),
)
def test_random_cases_equal_reference(
    float_device,
    seed,
    nodes,
    rows,
    hops,
    degree,
    shape,
    types,
    relations,
    sorted_types,
    negative_slope,
    dropout,
):
    torch.manual_seed(seed)
    if interpreted():
        nodes, shape = nodes // 4 + 1, (min(shape[0], 2), *shape[1:])
    inputs, partition = make_case(
        nodes, rows, hops, degree, shape, types, relations, sorted_types=sorted_types
    )
    options = {"hops": partition, "negative_slope": negative_slope, "dropout": dropout}
    assert_equals_reference("hop_attention", inputs, float_device, **options)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_dtypes(float_device, dtype):
    inputs, hops = make_case()
    assert_equals_reference("hop_attention", inputs, float_device, dtype, hops=hops, dropout=0.2)


@pytest.mark.parametrize("shape", [(1, 63, 65), (1, 64, 64), (8, 1, 1), (2, 100, 7), (1, 257, 130)])
def test_widths(float_device, shape):
    inputs, hops = make_case(20 if interpreted() else 70, rows=4, shape=shape)
    assert_equals_reference("hop_attention", inputs, float_device, hops=hops)


@pytest.mark.parametrize("nodes", [63, 64, 65, 127, 128, 129])
def test_sizes_around_a_tile(float_device, nodes):
    inputs, hops = make_case(nodes, rows=nodes // 4 + 1, degree=8, shape=(1, 4, 4))
    assert_equals_reference("hop_attention", inputs, float_device, hops=hops)


@pytest.mark.parametrize(
    "size",
    [
        {"nodes": 700, "rows": 600, "degree": 5},
        {"nodes": 30_000, "rows": 1, "degree": 30},
        {"nodes": 9000, "rows": 40, "degree": 5, "hops": 4, "sorted_types": True},
        {"nodes": 5000, "rows": 5000, "degree": 1.5, "hops": 2},
        {"nodes": 4000, "rows": 40, "degree": 14, "hops": 4, "sorted_types": True},
    ],
    ids=["many bitmaps", "one row", "thin bitmaps", "lists", "few rows of blocks"],
)
def test_any_number_of_threads(threads, size):
    inputs, hops = make_case(shape=(2, 4, 4), **size)
    assert_equals_reference("hop_attention", inputs, "cpu", hops=hops, dropout=0.1)
    first, second = (
        with_gradients(hop_attention, inputs, torch.float32, "cpu", hops=hops) for _ in "12"
    )
    assert all(torch.equal(first[name], second[name]) for name in first)


def make_blocks(shape, types=2, relations=4):
    """Every width has both full and thin rows here, and the last block is cut short."""
    inputs, hops = make_case(330, 75, 3, 26, shape, types, relations, sorted_types=True)
    assert (hops.counts > 255).sum() > 32
    assert ((hops.counts[:, 2:] > 10) & (hops.counts[:, 2:] < 50)).sum() > 4
    assert (hops.counts[:, 1] > 330 // 16).sum() > 8
    return inputs, hops


@pytest.mark.parametrize("shape", [(1, 64, 64), (3, 7, 31), (2, 115, 2), (2, 1, 1), (1, 48, 24)])
@pytest.mark.parametrize("change", ["none", "dropout", "slope", "large q", "NaN in v", "no tables"])
def test_dense_blocks(instruction_set, routes, shape, change):
    inputs, hops = make_blocks(shape, 0, 0) if change == "no tables" else make_blocks(shape)
    if change == "large q":
        inputs["q"][::3] -= 1000
    if change == "NaN in v":
        inputs["v"][70] = torch.nan
        z = hop_attention(**{name: x.float() for name, x in inputs.items()}, hops=hops)
        assert torch.equal(z.isnan(), hopgt.reference.hop_attention(**inputs, hops=hops).isnan())
    else:
        options = {"dropout": {"dropout": 0.3}, "slope": {"negative_slope": 0.2}}.get(change, {})
        assert_equals_reference("hop_attention", inputs, "cpu", hops=hops, **options)
    assert routes() >= {"full rows", "thin rows"}


@pytest.mark.parametrize(("nodes", "rows"), [(64, 64), (700, 600), (2100, 9)])
def test_long_lists_of_hop_one_join_blocks(threads, routes, nodes, rows):
    inputs, hops = make_case(nodes, rows, 1 + (rows == 9), nodes / 4, (2, 20, 12), 0, 0)
    assert (hops.counts[:, 1] > nodes // 16).sum() > rows // 2
    options = {"dropout": 0.2, "negative_slope": 0.2}
    assert_equals_reference("hop_attention", inputs, "cpu", hops=hops, **options)
    assert routes() & {"full rows", "thin rows"}


@pytest.mark.parametrize(
    ("size", "route"),
    [
        ({"nodes": 30_000, "rows": 300, "degree": 3, "hops": 3}, "split rows"),
        ({"nodes": 700, "rows": 600, "degree": 5}, "split rows, with copies"),
        ({"nodes": 4000, "rows": 40, "degree": 14, "hops": 4}, "split columns"),
    ],
)
@pytest.mark.parametrize("threads", [2], indirect=True)
def test_how_threads_share_the_pairs(threads, routes, size, route):
    inputs, hops = make_case(shape=(2, 16, 16), **size)
    assert_equals_reference("hop_attention", inputs, "cpu", hops=hops)
    assert route in routes()


@pytest.mark.parametrize("name", ["upstream", "q", "k", "v", "att"])
def test_nan_reaches_no_gradient_outside_its_dense_set(instruction_set, name):
    inputs, hops = make_blocks((2, 8, 8))
    upstream = torch.ones(75, 4, 2, 8)
    row, hop = divmod(int((hops.counts - 200).abs().argmin()), 4)
    place = {"upstream": (row, hop), "q": (row,), "k": (329,), "v": (329,), "att": ()}[name]
    (inputs | {"upstream": upstream})[name][(*place, 0, 0)] = torch.nan
    leaves = {key: x.float().requires_grad_() for key, x in inputs.items()}
    actual, expected = (
        torch.autograd.grad(attend(**leaves, hops=hops), list(leaves.values()), upstream)
        for attend in (hop_attention, hopgt.reference.hop_attention)
    )
    assert expected[1].isnan().any()
    for key, ours, theirs in zip(leaves, actual, expected, strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan()), key


def test_long_lists_over_a_large_graph(threads):
    inputs, hops = make_case(40_000, 600, hops=2, degree=6, shape=(1, 24, 40))
    assert ((hops.counts > 100) & (hops.counts < 40_000 // 32)).sum() > 20
    assert_equals_reference("hop_attention", inputs, "cpu", hops=hops, dropout=0.1)


def test_dblp_equals_reference():
    graph = graphs.real("dblp")
    hops = hop_partition(
        graph.edge_index,
        4,
        targets=graph.labelled[:12],
        node_type=graph.node_type,
        edge_type=graph.edge_type,
    )
    inputs = make_inputs(12, graph.num_nodes, 1, 64, 64, type_emb=(4, 4), relation_emb=(6,))
    assert_equals_reference("hop_attention", inputs, "cpu", hops=hops)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: torch.cat([x, x], -1)[..., : x.size(-1)],
    ],
    ids=["stepped", "transposed", "sliced"],
)
def test_strides(float_device, view):
    inputs, hops = make_case(shape=(2, 3, 3))

    def strided(hops, **tensors):
        return hop_attention(hops=hops, **{name: view(x) for name, x in tensors.items()})

    actual = with_gradients(strided, inputs, torch.float32, float_device, hops=hops)
    expected = with_gradients(hop_attention, inputs, torch.float32, float_device, hops=hops)
    for name, value in actual.items():
        assert_close(value, expected[name], 1e-6, name)


def test_half_rows_that_overlap(float_device):
    """Widened to float32, such windows no longer have adjacent channels."""
    inputs, hops = make_case(nodes=6, shape=(1, 16, 16))
    inputs = {name: x.to(float_device, torch.float16) for name, x in inputs.items()}
    windows, hops = inputs["k"].flatten()[:21].unfold(0, 16, 1)[:, None], hops.to(float_device)
    actual, expected = (
        hop_attention(**{**inputs, "k": x, "v": x}, hops=hops)
        for x in (windows, windows.contiguous())
    )
    assert_close(actual, expected)


def test_a_row_past_element_2_to_the_31(float_device):
    hops = hop_partition(torch.tensor([[1, 2, 2], [0, 0, 1]]), 2).to(float_device)
    inputs = {
        name: x.to(float_device, torch.float32) for name, x in make_inputs(3, 3, 1, 4, 4).items()
    }
    storage = torch.UntypedStorage(4 * (2**31 + 64), device=float_device)  # Never touched in full.
    far = inputs["k"].new_empty(0).set_(storage, 0, (3, 1, 4), (2**30 + 8, 4, 1)).copy_(inputs["k"])
    inputs["v"] = inputs["k"]
    expected = hop_attention(**inputs, hops=hops)
    assert_close(hop_attention(**{**inputs, "k": far, "v": far}, hops=hops), expected, 1e-6)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("shift", [1e3, -1e3])
def test_large_values_are_as_accurate_as_the_reference(float_device, name, shift):
    inputs, hops = make_case()
    inputs[name][..., ::2] += shift
    inputs = {key: x.float() for key, x in inputs.items()}
    exact = with_gradients(hopgt.reference.hop_attention, inputs, torch.float64, "cpu", hops=hops)
    plain = with_gradients(hopgt.reference.hop_attention, inputs, torch.float32, "cpu", hops=hops)
    actual = with_gradients(hop_attention, inputs, torch.float32, float_device, hops=hops)
    for key, value in actual.items():
        assert_close(value, exact[key], max(1e-5, 4 * relative_error(plain[key], exact[key])), key)


def test_one_softmax_does_not_spoil_another(float_device):
    edge_index = torch.tensor([[1, 2, 3, 4], [0, 0, 1, 1]])
    hops = hop_partition(edge_index, 2, targets=torch.tensor([0])).to(float_device)
    k = torch.tensor([0, 1, -1, -1e4, 50], device=float_device).view(5, 1, 1)
    v = torch.eye(5, device=float_device).view(5, 1, 5)
    z = hop_attention(k[:1], k, v, torch.ones_like(k[0]), hops, negative_slope=1.0)
    assert z[0, 1, 0, 1:3].tolist() == pytest.approx([0.881, 0.119], abs=1e-3)
    assert z[0, 2, 0, 3:].tolist() == [0, 1]


@pytest.mark.parametrize("name", ["q", "k", "v", "att", "type_emb", "relation_emb"])
def test_nan_appears_where_the_reference_has_it(float_device, name):
    inputs, hops = make_case()
    inputs[name].flatten()[0] = torch.nan
    expected = with_gradients(
        hopgt.reference.hop_attention, inputs, torch.float32, "cpu", hops=hops
    )
    actual = with_gradients(hop_attention, inputs, torch.float32, float_device, hops=hops)
    assert expected["z"].isnan().any()
    assert torch.equal(actual["z"].isnan().cpu(), expected["z"].isnan())


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_zero_heads_or_width(float_device, shape):
    inputs, hops = make_case(shape=shape)
    assert_equals_reference("hop_attention", inputs, float_device, hops=hops)


def test_dropout_keeps_the_mean_and_varies():
    inputs, hops = make_case(nodes=2000, rows=50, degree=20, types=0, relations=0)
    inputs.update(v=torch.ones_like(inputs["v"]), att=torch.zeros_like(inputs["att"]))
    first, second = (hop_attention(**inputs, hops=hops, dropout=0.4) for _ in "12")
    assert float(first[hops.counts > 100].mean()) == pytest.approx(1, abs=0.01)
    assert not torch.equal(first, second)
    assert not torch.equal(first[:, :, 0], first[:, :, 1])
    assert not hop_attention(**inputs, hops=hops, dropout=1.0).any()


def test_a_set_of_one_gives_its_score_no_gradient(instruction_set):
    inputs, hops = make_case(hops=0, shape=(3, 21, 19))
    grads = with_gradients(hop_attention, inputs, torch.float32, "cpu", hops=hops, dropout=0.3)
    assert not any(grads[name].any() for name in ("q", "k", "att"))


def test_gradcheck(float_device):
    inputs, hops = make_case(nodes=12, rows=3, hops=2, shape=(2, 2, 2), types=2, relations=2)
    hops = hops.to(float_device)

    def attend(*tensors):
        torch.manual_seed(3)
        named = dict(zip(inputs, tensors, strict=True))
        return hop_attention(**named, hops=hops, negative_slope=0.2, dropout=0.2)

    leaves = [x.to(float_device).requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)


def test_compiles_once_for_all_graph_sizes():
    compiled = torch.compile(hop_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, (nodes, rows) in enumerate([(400, 19), (700, 31)]):
        inputs, hops = make_case(nodes, rows)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            actual = with_gradients(compiled, inputs, torch.float32, "cpu", hops=hops)
        expected = with_gradients(hop_attention, inputs, torch.float32, "cpu", hops=hops)
        assert all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize(
    ("name", "change", "error", "names"),
    [
        ("q", lambda x: x[:-1], ValueError, r"q.*per target \(9\).*8"),
        ("q", lambda x: x[:, 0], ValueError, r"q.*\[T, H, D\]"),
        ("q", lambda x: x.long(), TypeError, "q.*int64"),
        ("k", lambda x: x[..., :3], ValueError, r"k.*\[N, 2, 8\].*\[150, 2, 3\]"),
        ("k", lambda x: x.float(), TypeError, "k.*float64.*float32"),
        ("v", lambda x: x[:5], ValueError, "v.*150.*5"),
        ("v", lambda x: x.to("meta"), ValueError, "v.*cpu.*meta"),
        ("att", lambda x: None, TypeError, "att.*NoneType"),
        ("type_emb", lambda x: x[:2, :2], IndexError, "type_emb.*node_type 2"),
        ("relation_emb", lambda x: x[:1], IndexError, "relation_emb.*edge_type 3"),
        ("hops", lambda x: x.counts, TypeError, "hops.*hop_partition"),
        (
            "hops",
            lambda x: hop_partition(x.edge_index(1), 1, num_nodes=150)[:9],
            ValueError,
            "node_type",
        ),
        (
            "hops",
            lambda x: hop_partition(x.edge_index(1), 1, num_nodes=151)[:9],
            ValueError,
            "k.*151",
        ),
        ("hops", lambda x: (x.counts.mul_(1000), x)[1], ValueError, "hops.*changed"),
        ("hops", lambda x: (x.edge_type.add_(9), x)[1], ValueError, "hops.*changed"),
        ("dropout", lambda x: 1.5, ValueError, "dropout.*1.5"),
        ("negative_slope", lambda x: float("nan"), ValueError, "negative_slope.*nan"),
    ],
)
def test_bad_arguments(name, change, error, names):
    inputs, hops = make_case()
    arguments = {**inputs, "hops": hops}
    with pytest.raises(error, match=names):
        hop_attention(**{**arguments, name: change(arguments.get(name))})
