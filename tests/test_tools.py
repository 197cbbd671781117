"""The table of (operator or layer) × (tool of PyTorch). subjects.py has its rows."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hopgt
from hopgt.ops.registry import OPERATORS, Differentiable
from tests.subjects import DIFFERENTIABLE, LAYERS, SUBJECTS, Call, first_calls, subject

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:There is a performance drop"),
]

REFUSE_TRACING = {"GraphMamba", "SelectiveKNNConv"}


def assert_same(actual, expected):
    single = (actual[0] if isinstance(actual, tuple) else actual).dtype == torch.float32
    tolerance = 1e-4 if single else 1e-9
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def leaves(inputs):
    return [x.clone().requires_grad_() for x in inputs]


def loss_of(f):
    return lambda *inputs: f(*inputs).tanh().sum()


def gradient(f, inputs):
    inputs = leaves(inputs)
    return torch.autograd.grad(loss_of(f)(*inputs), inputs, materialize_grads=True)


def func_grad(f, inputs):
    return torch.func.grad(loss_of(f), argnums=tuple(range(len(inputs))))(*inputs)


def two_sums(f):
    return lambda *inputs: torch.stack([f(*inputs).sum(), f(*inputs).sin().sum()])


def dual_numbers(f, inputs):
    with forward_ad.dual_level():
        *others, last = inputs[:3]
        last = forward_ad.make_dual(last, last.cos())
        return forward_ad.unpack_dual(f(*others, last, *inputs[3:])).tangent


def second_derivative(f, inputs):
    inputs = leaves(inputs)
    slopes = torch.autograd.grad(loss_of(f)(*inputs), inputs, create_graph=True, allow_unused=True)
    size = sum(x.square().sum() for x in slopes if x is not None)
    return torch.autograd.grad(size, inputs, materialize_grads=True)


def per_sample_gradients(f, inputs):
    of_first = torch.func.grad(lambda x: loss_of(f)(x, *inputs[1:]))
    return torch.vmap(of_first)(torch.stack([inputs[0], inputs[0] / 2]))


def gradient_of_vmap(f, inputs):
    return gradient(
        lambda x, *rest: torch.vmap(lambda x: f(x, *rest))(torch.stack([x, x / 2])), inputs
    )


def with_other_strides(f, inputs):
    """A hook, such as one that offloads, may give back a saved tensor in another layout."""

    def restride(x):
        return torch.stack([x, torch.zeros_like(x)], -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(restride, lambda x: x):
        return gradient(f, inputs)


DERIVATIVES = {
    "backward": gradient,
    "jvp": lambda f, inputs: torch.func.jvp(f, inputs, inputs)[1],
    "dual numbers": dual_numbers,
    "grad": func_grad,
    "jacrev": lambda f, inputs: torch.func.jacrev(two_sums(f))(*inputs),
    "jacobian": lambda f, inputs: torch.autograd.functional.jacobian(
        two_sums(f), inputs, vectorize=True
    ),
    "second": second_derivative,
    "vmap of grad": per_sample_gradients,
    "grad of vmap": gradient_of_vmap,
    "in place": lambda f, inputs: gradient(lambda *x: f(*x).mul_(2).relu_(), inputs),
    "checkpoint": lambda f, inputs: gradient(
        lambda *x: checkpoint(f, *x, use_reentrant=False), inputs
    ),
    "other strides": with_other_strides,
}


@pytest.mark.parametrize("tool", DERIVATIVES)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_derivative_is_the_references(name, tool):
    function, reference, inputs, _ = subject(name)
    expected = DERIVATIVES["backward" if tool == "checkpoint" else tool](reference, inputs)
    assert_same(DERIVATIVES[tool](function, inputs), expected)


TRACERS = {
    "jit.trace": torch.jit.trace,
    "make_fx": lambda f, inputs: make_fx(f)(*inputs),
    "export": lambda f, inputs: torch.export.export(f, inputs).module(),
    "compile": lambda f, inputs: torch.compiler.reset() or torch.compile(f, backend="aot_eager"),
}


@pytest.mark.parametrize("tool", TRACERS)
@pytest.mark.parametrize("name", SUBJECTS)
def test_a_recorded_program_is_right_on_new_input_or_refused_by_name(name, tool):
    function, reference, inputs, others = subject(name)
    if name in REFUSE_TRACING and tool != "compile":
        with pytest.raises(RuntimeError, match=name):
            TRACERS[tool](function, inputs)
        return
    if (name, tool) == ("SelectiveKNNConv", "compile") and torch.__version__.startswith("2.8."):
        pytest.xfail("torch 2.8 cannot compile a cached property that is not filled yet")
    program = TRACERS[tool](function, inputs)
    assert_same(program(*others), reference(*others))
    if name in DIFFERENTIABLE:
        assert_same(gradient(program, others), gradient(reference, others))


@pytest.mark.parametrize("name", SUBJECTS)
def test_vmap(name):
    function, reference, inputs, others = subject(name)
    if name in ("hop_partition", "relation_sets"):  # Other edges give results of another size.
        others = inputs
    actual = torch.vmap(function)(*map(torch.stack, zip(inputs, others, strict=True)))
    assert_same(actual[0], reference(*inputs))
    assert_same(actual[1], reference(*others))


@pytest.mark.parametrize("name", SUBJECTS)
def test_inference_mode(name):
    function, reference, inputs, _ = subject(name)
    with torch.inference_mode():
        assert_same(function(*inputs), reference(*inputs))


@pytest.mark.parametrize("name", SUBJECTS)
def test_the_profiler_and_the_flop_counter_see_the_kernels(name):
    function, _, inputs, _ = subject(name)
    with torch.autograd.profiler.profile() as profile, FlopCounterMode(display=False) as counter:
        loss_of(function)(*leaves(inputs)).backward() if name in DIFFERENTIABLE else function(
            *inputs
        )
    events = {event.name for event in profile.function_events if "hopgt::" in event.name}
    assert f"hopgt::{name}" in events or (name in LAYERS and events)
    counted = {
        str(op).replace(".", "::") for op, n in counter.get_flop_counts()["Global"].items() if n
    }
    assert {event for event in events if event.endswith("_backward")} <= counted


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    operator, flat = OPERATORS[name], list(first_calls()[name])
    if isinstance(operator, Differentiable):
        first = next(i for i, x in enumerate(flat) if x is not None)
        flat[first], flat[-1] = flat[first].clone().requires_grad_(), True
    torch.library.opcheck(operator.overload, flat)


def test_every_layer_is_in_the_table():
    layers = {name for name in dir(hopgt.nn) if name[0].isupper() and not name.isupper()}
    assert {*layers, *hopgt.nn.PYG_LAYERS} <= set(LAYERS)


@pytest.mark.parametrize("tool", ["jit.trace", "make_fx", "export"])
def test_the_partition_refuses_to_be_traced(tool):
    function = Call(lambda _, edges: hopgt.hop_partition(edges, 2).counts)
    with pytest.raises(RuntimeError, match="hop_partition cannot be traced"):
        TRACERS[tool](function, (torch.randint(9, (2, 20)),))


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_a_traced_layer_takes_another_graph(edge_dim):
    def graph(nodes, edges, loops):
        edge_index = torch.randint(nodes, (2, edges))
        edge_index[1] = (edge_index[0] + (torch.arange(edges) >= loops)) % nodes
        return torch.randn(nodes, 8), edge_index, *[torch.randn(edges, 3)] * bool(edge_dim)

    conv, other = hopgt.nn.GATv2Conv(8, 4, 2, edge_dim=edge_dim), graph(31, 90, 5)
    assert_same(torch.jit.trace(conv, graph(12, 40, 0))(*other), conv(*other))


@pytest.mark.parametrize("tool", ["jit.trace", "export"])
def test_a_traced_search_takes_other_graphs(tool):
    function = Call(lambda _, x, batch: hopgt.knn_graph(x, 4, batch))
    program = TRACERS[tool](function, (torch.randn(20, 3), torch.arange(20) // 10))
    x, batch = torch.randn(20, 3), torch.arange(20) % 7
    assert torch.equal(program(x, batch), hopgt.reference.knn_graph(x, 4, batch))


def test_a_traced_attention_refuses_features_of_another_graph():
    hops = hopgt.hop_partition(torch.randint(9, (2, 20)), 2, num_nodes=9)
    q, att = torch.randn(9, 1, 4), torch.randn(1, 4)
    program = torch.jit.trace(lambda k: hopgt.hop_attention(q, k, k, att, hops), q.clone())
    with pytest.raises(RuntimeError, match="v to have 9 rows"):
        program(q[:3])


@pytest.mark.parametrize("name", ["Mamba", "HopTransformer"])
def test_a_sequence_layer_is_recorded_for_any_length(name):
    layer, example, other = getattr(hopgt.nn, name)(8), torch.randn(2, 5, 8), torch.randn(2, 70, 8)
    lengths = ({1: torch.export.Dim("L", min=3, max=4096)},)
    exported = torch.export.export(layer, (example,), dynamic_shapes=lengths).module()
    assert_same(exported(other), layer(other))
    assert_same(torch.jit.trace(layer, example)(other), layer(other))
