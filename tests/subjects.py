"""The rows of the table in test_tools.py: every layer, and every registered operator.

An operator needs no entry. It is given the arguments of its first call by a layer below or by a
case of `hopgt check`.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hopgt
from hopgt.nn.dropout import Dropout
from hopgt.ops.registry import OPERATORS, Differentiable
from hopgt.ops.sets.semantic_attention import semantic_attention
from hopgt.selfcheck.cases import CASES, Draw

NODES, WIDTH = 12, 8


class Call(torch.nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


class Subject(NamedTuple):
    function: Call  # From the inputs to one tensor.
    reference: Callable  # The same in plain PyTorch.
    inputs: tuple
    others: tuple  # Other values for the inputs.


def _graph_layer(layer, **options):
    edges = torch.randint(NODES, (2, 40))
    return Call(lambda layer, x: layer(x, edges, **options), layer)


def _hop_attention():
    types = {"node_type": torch.arange(NODES) % 2, "edge_type": torch.arange(40) % 3}
    hops = hopgt.hop_partition(torch.randint(NODES, (2, 40)), 2, **types)
    layer = hopgt.nn.HopAttention(WIDTH, 2, num_node_types=2, num_relations=3)
    return Call(lambda layer, x: layer(x, hops), layer)


def _sequence_layer(layer):
    return Call(lambda layer, x: layer(x.unflatten(0, (-1, 4))), layer)


def _heterogeneous_layer(kind):
    graphs = {(a, "to", b): torch.randint(NODES // 2, (2, 15)) for a, b in ("ab", "bb", "ba")}

    def call(layer, x):
        return torch.cat([*layer(dict(zip("ab", x.chunk(2), strict=True)), graphs).values()])

    return Call(call, kind(WIDTH, WIDTH, (["a", "b"], list(graphs)), heads=2))


LAYERS = {
    "DynamicEdgeConv": lambda: Call(
        # PyG's maximum keeps its result for backward, so that cannot be changed in place.
        lambda layer, x: layer(x),
        hopgt.nn.DynamicEdgeConv(torch.nn.Linear(2 * WIDTH, 4), 3, "add"),
    ),
    "GATConv": lambda: _graph_layer(hopgt.nn.GATConv(WIDTH, 4, 2)),
    "HANConv": lambda: _heterogeneous_layer(hopgt.nn.HANConv),
    "HGTConv": lambda: _heterogeneous_layer(hopgt.nn.HGTConv),
    "RGCNConv": lambda: _graph_layer(
        hopgt.nn.RGCNConv(WIDTH, 4, 3), edge_type=torch.arange(40) % 3
    ),
    "TransformerConv": lambda: _graph_layer(hopgt.nn.TransformerConv(WIDTH, 4, 2)),
    "GATv2Conv": lambda: _graph_layer(hopgt.nn.GATv2Conv(WIDTH, 4, 2, bias=False)),
    "GATv2Conv, edge features": lambda: _graph_layer(
        hopgt.nn.GATv2Conv(WIDTH, 4, 2, edge_dim=3), edge_attr=torch.randn(40, 3).double()
    ),
    "GraphMamba": lambda: _graph_layer(hopgt.nn.GraphMamba(WIDTH)),
    "HopAttention": _hop_attention,
    "HopTransformer": lambda: _sequence_layer(hopgt.nn.HopTransformer(WIDTH, 1, 2)),
    "Mamba": lambda: _sequence_layer(hopgt.nn.Mamba(WIDTH)),
    "Mamba2": lambda: _sequence_layer(hopgt.nn.Mamba2(WIDTH, 4, headdim=8)),
    "SelectiveKNNConv": lambda: _selective_knn_conv(),
}


def _selective_knn_conv():
    pairs = hopgt.nn.knn_pairs(torch.randn(NODES, 2), torch.randint(NODES, (2, 20)))
    # Selection is a step function with a made-up gradient.
    return Call(lambda layer, x: layer(x, pairs), hopgt.nn.SelectiveKNNConv(WIDTH, selection=False))


def _layer(name):
    function = LAYERS[name]().double()

    def reference(x):
        with hopgt.use_backend("reference"):
            return function(x)

    x, other = torch.randn(2, NODES, WIDTH, dtype=torch.float64)
    return Subject(function, reference, (x.clone(),), (other.clone(),))


@cache
def first_calls():
    calls = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            copies = [x.detach().clone() if torch.is_tensor(x) else x for x in args]
            calls.setdefault(function.name().removeprefix("hopgt::"), copies)
            return function(*args, **kwargs or {})

    with torch.random.fork_rng([]), Record():
        torch.manual_seed(0)
        for subject in map(_layer, LAYERS):
            subject.function(*subject.inputs)
        for case in CASES.values():
            case(Draw(torch.device("cpu"), torch.float64))
        with patch("hopgt.ops.linear.CPU_STEP", 8):
            semantic_attention(*(torch.randn(n).double() for n in ((3, 5, 4), (4, 4), 4, 4)))
        Dropout(0.5)(torch.ones(5000))
        with patch("hopgt.ops.linear._gains", lambda *_: True):
            hopgt.ops.linear.linear(torch.randn(9, 5), torch.randn(4, 5), torch.randn(4))
    return calls


def _operator(name):
    operator, flat = OPERATORS[name], first_calls()[name]
    differentiable = isinstance(operator, Differentiable)
    flat = flat[:-1] if differentiable else flat
    places = [i for i in range(operator.inputs if differentiable else 1) if flat[i] is not None]

    def arguments(inputs):
        given = dict(zip(places, inputs, strict=True))
        return operator.arguments(*(given.get(i, x) for i, x in enumerate(flat)))

    function = Call(lambda _, *inputs: operator(arguments(inputs))[0])
    reference = (
        (lambda *inputs: operator.reference(arguments(inputs))[0]) if differentiable else function
    )
    inputs = tuple(flat[i].clone() for i in places)
    return Subject(function, reference, inputs, tuple(x.flip(0) for x in inputs))


SUBJECTS = [*OPERATORS, *LAYERS]
DIFFERENTIABLE = [
    name for name in SUBJECTS if name in LAYERS or isinstance(OPERATORS[name], Differentiable)
]


def subject(name):
    return _layer(name) if name in LAYERS else _operator(name)
