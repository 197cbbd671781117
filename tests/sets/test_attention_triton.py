"""What only the Triton kernels of hop and edge attention can get wrong."""

import inspect
from importlib import import_module

import pytest
import torch

import hopgt
from tests.sets import test_edge_attention, test_hop_attention
from tests.sets.attention_cases import (
    assert_equals_reference,
    dense_hops,
    for_score,
    interpreted,
    make_inputs,
    with_gradients,
)
from tests.support import ROOT, assert_close, relative_error
from tests.triton_compiler import ARCHITECTURES, assert_fits, compile_launches, triton

hop_case, edge_case = test_hop_attention.make_case, test_edge_attention.make_case


@pytest.fixture(params=[pytest.param("triton", marks=pytest.mark.gpu)])
def device(triton_device, monkeypatch):
    """In the interpreter, every launch is also checked for races and stray addresses."""
    if interpreted():
        import_module("tests.triton_interpreter").watch_memory(monkeypatch)
    return triton_device


@pytest.mark.parametrize("programs", [1, 4, 1024])
def test_sweeps_split_in_any_way(device, monkeypatch, programs):
    monkeypatch.setattr("hopgt.kernels.sets.tiles.PROGRAMS", programs)
    inputs, hops = hop_case(nodes=97, rows=65, shape=(1, 3, 5), types=2, sorted_types=True)
    assert len(hops._bitmaps) > 65
    assert_equals_reference("hop_attention", inputs, device, hops=hops, dropout=0.2)


def test_long_lists_between_bitmaps(device):
    """Hop 1 is always a list, however long. The next hop is a bitmap, or a short list."""
    edge_index = torch.cat([torch.randint(120, [2, 60]), torch.randint(120, [2, 300])], 1)
    edge_index[1, 60:] = torch.tensor([0, 2]).repeat(150)
    edge_type = torch.randint(2, [360])
    hops = hopgt.hop_partition(edge_index, 3, targets=torch.arange(5), edge_type=edge_type)
    assert hops.counts[:, 1].max() > 64
    assert len(hops._bitmaps)
    inputs = make_inputs(5, hops.num_nodes, 1, 4, 4, relation_emb=(2,))
    assert_equals_reference("hop_attention", inputs, device, hops=hops, dropout=0.2)


@pytest.mark.parametrize("embedding", ["table", "per edge"])
def test_hubs_and_lists_around_a_piece(device, monkeypatch, embedding):
    monkeypatch.setattr("hopgt.kernels.sets.walk.PIECE", 32)
    degrees = torch.tensor([0, 32, 0, 33, 31, 1, 64, 0, 65, 1100, 2, 0])
    inputs, graph = edge_case(len(degrees), 6, int(degrees.sum()), (1, 3, 2), embedding)
    graph["edge_index"][1] = torch.repeat_interleave(degrees)[torch.randperm(int(degrees.sum()))]
    options = {**graph, "negative_slope": 0.2, "dropout": 0.6}
    assert_equals_reference("edge_attention", inputs, device, **options)


@pytest.mark.parametrize("reduce", ["mean", "min"])
def test_hubs_on_both_sides_of_prepared_edges(device, monkeypatch, reduce):
    monkeypatch.setattr("hopgt.kernels.sets.walk.PIECE", 32)
    inputs, graph = edge_case(12, 12, 500, (1, 3, 3), "none", skew=4)
    edges = hopgt.prepare_edges(graph["edge_index"].to(device), 12)
    weighted = {"x": inputs["v"], "weight": inputs["k"].flatten()[torch.arange(500) % 36]}
    assert_equals_reference("aggregate", weighted, device, sets=edges, reduce=reduce)
    assert_equals_reference("edge_attention", inputs, device, edge_index=edges, self_loops=True)


@pytest.mark.parametrize("slope", [0.0, 0.2])
@pytest.mark.parametrize("size", [20, 1e4])
def test_large_q_that_k_cancels(device, size, slope):
    inputs, hops = hop_case(nodes=70, shape=(1, 8, 8), types=0, relations=0)
    inputs["q"] += size
    inputs["k"] -= size
    assert_equals_reference("hop_attention", inputs, device, hops=hops, negative_slope=slope)


def test_large_and_small_nodes_in_one_set(device):
    """The two formulas for scores, and for the gradient of `att`, must fit together."""
    inputs, hops = hop_case(nodes=130, rows=66, hops=2, shape=(1, 4, 4), types=0, relations=0)
    inputs["q"][65] -= 1e3
    inputs["k"][70] -= 1e3
    assert_equals_reference("hop_attention", inputs, device, hops=hops)


def test_huge_scores_pick_one_member(device):
    inputs, hops = hop_case(nodes=40, shape=(1, 8, 8), types=0, relations=0)
    inputs = {name: x.float() for name, x in inputs.items()}
    inputs["k"] = torch.randn_like(inputs["k"]) * 1e12
    options = {"hops": hops, "negative_slope": 0.2}
    expected = with_gradients(
        hopgt.reference.hop_attention, inputs, torch.float64, "cpu", **options
    )
    actual = with_gradients(hopgt.hop_attention, inputs, torch.float32, device, **options)
    assert all(relative_error(actual[name], expected[name]) < 1e-5 for name in actual)


@pytest.mark.parametrize(
    ("name", "value"),
    [("q", torch.nan), ("k", torch.nan), ("v", torch.nan), ("v", torch.inf), ("v", -torch.inf)],
)
def test_one_bad_number_spoils_only_its_sets(device, name, value):
    inputs, hops = hop_case(nodes=60, hops=2, shape=(1, 4, 4), types=2)
    row = int(hops.counts[:, 2].argmax())
    assert hops.counts[row, 2] > 60 // 32  # A bitmap.
    inputs[name][row if name == "q" else hops.neighbors(row, 2)[0], 0, 1] = value
    expected = with_gradients(
        hopgt.reference.hop_attention, inputs, torch.float64, "cpu", hops=hops
    )
    actual = with_gradients(hopgt.hop_attention, inputs, torch.float32, device, hops=hops)
    assert torch.equal(actual["z"].isnan().cpu(), expected["z"].isnan())
    assert torch.equal(actual["z"].isposinf().cpu(), expected["z"].isposinf())
    for key, result in actual.items():
        finite = expected[key].isfinite()
        assert torch.equal(result.isfinite().cpu(), finite), key
        assert_close(result.cpu()[finite], expected[key][finite], name=key)


def test_half_inputs_beside_float32_parameters(device):
    inputs, hops = hop_case(shape=(1, 8, 8))
    expected = with_gradients(
        hopgt.reference.hop_attention, inputs, torch.float64, "cpu", hops=hops
    )

    def mixed(q, k, v, **rest):
        return hopgt.hop_attention(q.half(), k.bfloat16(), v.half(), **rest)

    for name, value in with_gradients(mixed, inputs, torch.float32, device, hops=hops).items():
        assert_close(value, expected[name], 4e-3, name)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
@pytest.mark.parametrize("size", [(20_000, 700, 3, 8), (20_000, 20_000, 2, 3)])
def test_large_graphs_give_the_same_bits_twice(size):
    inputs, hops = hop_case(*size)
    assert_equals_reference("hop_attention", inputs, "cuda", hops=hops, dropout=0.1)
    first, second = (
        with_gradients(hopgt.hop_attention, inputs, torch.float32, "cuda", hops=hops) for _ in "12"
    )
    assert all(torch.equal(first[name], second[name]) for name in first)


def attend_hops(dtype, shape, everything, nodes=150, rows=9, hops=3, types=3):
    torch.manual_seed(0)
    types *= everything
    inputs, partition = hop_case(nodes, rows, hops, 8, shape, types, relations=types)
    assert len(partition._bitmaps)
    options = {"hops": partition, "dropout": 0.1 * everything}
    with_gradients(hopgt.hop_attention, inputs, dtype, "cpu", **options)


def attend_edges(dtype, shape, embedding, sizes=(11, 17, 60)):
    inputs, graph = edge_case(*sizes, shape, embedding)
    with_gradients(hopgt.ops.edge_attention, inputs, dtype, "cpu", **graph, dropout=0.1)


def on_sets(name, dtype, options):
    """Over hop sets, or over edges with hubs."""
    torch.manual_seed(0)
    options = dict(options)
    inputs, graph = edge_case(70, 70, 900, (2, 32, 32), options.pop("embedding", "none"))
    sets = graph["edge_index"]
    if options.pop("hops", False):
        sets = dense_hops()
        inputs["q"] = inputs["q"][: len(sets)]
    if name == "aggregate":
        weight = {"weight": torch.randn(900)} if torch.is_tensor(sets) else {}
        inputs = {"x": inputs["v"], **weight}
    with_gradients(
        getattr(hopgt.ops, name), for_score(name, inputs), dtype, "cpu", sets=sets, **options
    )


def test_no_argument_is_forced_into_32_bits():
    """The interpreter ignores annotations, and would not notice a stride of 2³¹ being cut."""
    functions = [
        function
        for path in (ROOT / "kernels").rglob("*.py")
        for name in [".".join(path.relative_to(ROOT).with_suffix("").parts)]
        for function in vars(import_module(f"hopgt.{name}")).values()
        if isinstance(function, triton.KernelInterface)
    ]
    assert functions
    assert not [f.fn for f in functions if int in inspect.get_annotations(f.fn).values()]


# Between them, they take every branch that is chosen at compile time.
MAIN = {
    "1 x 64, tables and dropout": (attend_hops, torch.float32, (1, 64, 64), True),
    "4 x 16, plain": (attend_hops, torch.float32, (4, 16, 16), False),
    "bfloat16": (attend_hops, torch.bfloat16, (1, 64, 64), True),
    "edge features": (attend_edges, torch.float16, (4, 16, 16), "per edge"),
    "edge types": (attend_edges, torch.float32, (2, 128, 128), "table"),
    "GAT": (on_sets, "gat_attention", torch.float32, {"self_loops": True, "dropout": 0.1}),
    "dot, edges": (on_sets, "dot_attention", torch.bfloat16, {"embedding": "features"}),
    "mean, edges": (on_sets, "aggregate", torch.float16, {}),
    "min, hop sets": (on_sets, "aggregate", torch.float32, {"hops": True, "reduce": "min"}),
}
OTHER = {
    "dot, hop sets": (on_sets, "dot_attention", torch.float32, {"hops": True}),
    "float64, odd widths": (attend_hops, torch.float64, (3, 5, 70), True),
    "one channel": (attend_edges, torch.float32, (1, 1, 1), "none"),
    "very wide": (attend_edges, torch.float32, (1, 1500, 3), "none"),
    "16 warps": (attend_edges, torch.float32, (1, 4096, 4096), "table"),
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", MAIN | OTHER)
def test_compiles_and_fits(name, architecture):
    kernels = compile_launches(architecture, *(MAIN | OTHER)[name])
    assert_fits(kernels, may_spill=name in OTHER)
    for kernel in kernels:
        if kernel.name.startswith("_tiles") and name in MAIN:
            instruction = "wgmma" if architecture == 90 else "mma.sync"
            assert any(instruction in line and "tf32" in line for line in kernel.ptx.splitlines())


@pytest.mark.slow
def test_a_new_graph_size_compiles_nothing():
    """Triton would compile apart for integers that are 1, multiples of 16, and the rest.

    A graph with few pairs only leaves out the kernels that merge pieces.
    """

    def keys(*call):
        return {(kernel.name, kernel.key) for kernel in compile_launches(90, *call)}

    hops, edges = MAIN["1 x 64, tables and dropout"], MAIN["edge types"]
    for sizes in (1024, 16, 15, 16), (33, 1, 2, 1), (3001, 200, 4, 5):
        assert keys(*hops, *sizes) <= keys(*hops, 150, 99)
    for sizes in (1, 1, 1), (16, 32, 512), (301, 7, 4097):
        assert keys(*edges, sizes) <= keys(*edges, (11, 17, 601))
