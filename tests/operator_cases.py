"""Random arguments for every operator, for the tests that hold all of them to one property.

A case draws its sizes and options from `random`, and its values from torch's generator.
"""

import random

import torch

import hopgt
from tests import graphs
from tests.scans.scan_cases import OPTIONAL, is_float, offsets, scan_inputs
from tests.scans.ssd_cases import OPTIONAL as SSD_OPTIONAL
from tests.scans.ssd_cases import ssd_inputs
from tests.sets.attention_cases import for_score, interpreted, make_inputs, off_the_kink

EDGES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 129, 257, 330, 700)


def size(largest):
    """Mostly at the edge of some vector or tile."""
    largest = min(largest, 17) if interpreted() else largest
    return random.choice([count for count in EDGES if count <= largest])


def coin():
    return random.random() < 0.5


def _heads():
    return size(3), size(65), size(65)


def _attention_options():
    return {"negative_slope": random.choice([0, 0, 0.2]), "dropout": random.choice([0, 0, 0.25])}


def hop_partition():
    nodes = size(700)
    edge_index = graphs.random_edges(nodes, nodes * random.choice([1, 3, 14]), skew=2)
    node_type = torch.randint(3, [nodes])
    return {
        "edge_index": edge_index,
        "num_hops": random.randint(1, 4),
        "num_nodes": nodes,
        "targets": torch.randint(nodes, [size(65)]),
        "node_type": node_type if coin() else node_type.sort().values,
        "edge_type": torch.randint(4, [edge_index.size(1)]),
        "max_per_hop": random.choice([None, None, size(100)]),
        "generator": None,
    }


def hop_attention():
    hops = hopgt.hop_partition(**hop_partition())
    tables = {"type_emb": coin() and (3, 3), "relation_emb": coin() and (4,)}
    inputs = make_inputs(len(hops), hops.num_nodes, *_heads(), **tables)
    return {**inputs, "hops": hops, **_attention_options()}


def edge_attention():
    rows, nodes, edges = size(65), size(65), size(700)
    edge_index = (torch.rand(2, edges) ** 2 * torch.tensor([[nodes], [rows]])).long()
    edge_type = torch.randint(3, [edges]) if coin() else None
    table = (3,) if edge_type is not None else coin() and (edges,)
    inputs = make_inputs(rows, nodes, *_heads(), edge_emb=table)
    if edge_type is not None and coin():  # Whole numbers keep the sums off the kink.
        inputs["edge_attr"], edge_type = torch.randint(-1, 2, [edges, 3]).double(), None
    graph = {"edge_index": edge_index, "edge_type": edge_type, "self_loops": not table and coin()}
    return {**inputs, **graph, **_attention_options()}


def _sets():
    """Hop sets or edges, with their numbers of rows and of nodes."""
    if coin():
        hops = hopgt.hop_partition(**hop_partition())
        return hops, len(hops), hops.num_nodes
    nodes = size(65)
    return graphs.random_edges(nodes, size(700), skew=2), nodes, nodes


def _attention(name):
    sets, rows, nodes = _sets()
    inputs = for_score(name, make_inputs(rows, nodes, *_heads()))
    return {**inputs, "sets": sets, "dropout": random.choice([0, 0, 0.25])}


def dot_attention():
    return _attention("dot_attention")


def gat_attention():
    return _attention("gat_attention")


def aggregate():
    sets, _, nodes = _sets()
    weight = off_the_kink(sets.size(1)) if torch.is_tensor(sets) and coin() else None
    reduce = random.choice(["sum", "mean", "max", "min"])
    return {"x": off_the_kink(nodes, size(257)), "sets": sets, "reduce": reduce, "weight": weight}


def _search(queries):
    k = size(33) if coin() else torch.randint(9, [queries])
    return {"k": k, "cosine": coin(), "batch_size": 3, "return_distance": True}


def _points(rows, width):
    points = torch.randn(rows, width, dtype=torch.float64)
    return points * (torch.rand(rows, width) < random.choice([1, 1, 0.05]))


def _batch(rows):
    return torch.randint(3, [rows]) if coin() else None


def knn():
    points, queries, width = size(330), size(65), size(65)
    batches = {"batch_x": _batch(points), "batch_y": _batch(queries)}
    return {"x": _points(points, width), "y": _points(queries, width), **batches} | _search(queries)


def knn_graph():
    rows, flow = size(257), random.choice(["source_to_target", "target_to_source"])
    options = {"batch": _batch(rows), "loop": coin(), "flow": flow}
    return {"x": _points(rows, size(65)), **options, **_search(rows)}


def _within(width):
    return {"r": width**0.5 * random.choice([0.1, 1.3]), "max_num_neighbors": size(129)}


def radius():
    x, y, batch_x, batch_y = map(knn().get, ("x", "y", "batch_x", "batch_y"))
    return {"x": x, "y": y, "batch_x": batch_x, "batch_y": batch_y, **_within(x.size(1))}


def radius_graph():
    graph = {key: x for key, x in knn_graph().items() if key in ("x", "batch", "loop", "flow")}
    return graph | _within(graph["x"].size(1))


def fps():
    rows, ratio = size(330), random.choice([0.01, 0.3, 1])
    return {
        "x": _points(rows, size(9)),
        "batch": _batch(rows),
        "ratio": ratio,
        "random_start": False,
    }


def _lengths():
    return [size(65), 0, size(33)] if coin() else None


def selective_scan():
    groups = size(3)
    return scan_inputs(
        *(size(3), groups * size(33), size(100), size(33)),
        lengths=_lengths(),
        forms=random.choices(["constant", "shared", groups], k=2),
        optional=[name for name in OPTIONAL if coin()],
        dtype=torch.float64,
        **{name: coin() for name in ("reverse", "delta_softplus", "return_last_state")},
    )


def ssd_scan():
    groups = size(3)
    optional = [name for name in SSD_OPTIONAL if coin()]
    sizes = size(3), size(129), groups * size(3), size(65), groups, size(65)
    return ssd_inputs(*sizes, lengths=_lengths(), optional=optional, return_final_states=coin())


def causal_conv():
    lengths, channels = _lengths(), size(65)
    shape = (1, channels, sum(lengths)) if lengths else (size(9), channels, size(100))
    return {
        "x": torch.randn(shape).double(),
        "weight": torch.randn(channels, size(9)).double(),
        "bias": torch.randn(channels).double() if coin() else None,
        "cu_seqlens": lengths and offsets(lengths),
        "reverse": coin(),
    }


_SETS = hop_attention, edge_attention, dot_attention, gat_attention, aggregate
DIFFERENTIABLE = {case.__name__: case for case in (*_SETS, selective_scan, ssd_scan, causal_conv)}
_SEARCHES = hop_partition, knn, knn_graph, radius, radius_graph, fps
SEARCHES = {case.__name__: case for case in _SEARCHES}
CASES = DIFFERENTIABLE | SEARCHES


def cases(name, count):
    """Arguments by name, with float64 values. A failed test shows the last seed."""
    for seed in range(max(1, count // 8) if interpreted() else count):
        print("seed", seed)
        random.seed(seed)
        torch.manual_seed(seed)
        yield CASES[name]()


def each(change, arguments, only=torch.is_tensor):
    return {key: change(x) if only(x) else x for key, x in arguments.items()}


def results(name, arguments, arrange=lambda upstream: upstream):
    """The outputs and gradients of `hopgt.ops.NAME`, by name, with one seed for every caller."""
    leaves = each(lambda x: x.detach().requires_grad_(), arguments, is_float)
    torch.manual_seed(1)
    outputs = getattr(hopgt.ops, name)(**leaves)
    if isinstance(outputs, hopgt.Hops):
        return outputs._tensors
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    named = {f"output {position}": x for position, x in enumerate(outputs)}
    if name in SEARCHES:
        return named
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in outputs]
    inputs = {f"grad {key}": x for key, x in leaves.items() if is_float(x)}
    grads = torch.autograd.grad(
        outputs, list(inputs.values()), [arrange(x) for x in upstream], materialize_grads=True
    )
    return named | dict(zip(inputs, grads, strict=True))


def reference_results(name, arguments):
    """On the CPU, and in float64 unless the result is exact anyway."""
    arguments = each(lambda x: x.to("cpu"), arguments, lambda x: hasattr(x, "to"))
    if name in DIFFERENTIABLE:
        arguments = each(torch.Tensor.double, arguments, is_float)
    with hopgt.use_backend("reference"):
        return results(name, arguments)
