"""Registers kernels as operators in `torch.ops.hopgt`, with autograd, fake and vmap rules.

An operator's arguments are the fields of a `NamedTuple`, which also gives its schema. Its caller
checks their types and shapes. Checks that read a tensor's values belong in the kernel function,
where a traced or compiled program repeats them.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hopgt.ops.flops import register_flops
from hopgt.private import eager

Arguments = TypeVar("Arguments", bound=tuple[Any, ...])
Tensors = Sequence[Any]  # Each is a tensor or None.

OPERATORS: dict[str, "Operator[Any]"] = {}

_LIBRARY = torch.library.Library("hopgt", "DEF")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    bool: "bool",
    str: "str",
}


class Operator(Generic[Arguments]):
    """An operator without a derivative. Calling it gives a sequence of `outputs` tensors.

    Args:
        kernel: computes the outputs, which share no memory with the arguments.
        fake: gives tensors of their shapes, dtypes and strides, without reading any values.
        flops: counts the additions and multiplications, from the shapes alone.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        *,
        outputs: int,
        kernel: Callable[[Arguments], Tensors],
        fake: Callable[[Arguments], Tensors],
        flops: Callable[[Arguments], int] = lambda _: 0,
    ) -> None:
        self.arguments = arguments
        self.overload = _define(
            name,
            _schema(arguments),
            outputs,
            kernel=lambda *flat: kernel(arguments(*flat)),
            fake=lambda *flat: fake(arguments(*flat)),
            flops=lambda *flat: flops(arguments(*flat)),
        )
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        OPERATORS[name] = self

    def __call__(self, arguments: Arguments) -> Tensors:
        return _as_tuple(self.overload(*arguments))


class Differentiable(Operator[Arguments]):
    """An operator whose first `inputs` arguments have gradients. Calling it gives its `results`.

    The kernels give values and first derivatives in reverse mode. Forward mode, higher derivatives
    and `torch.func`'s derivatives differentiate the reference instead.

    Args:
        saved: the number of further outputs, for backward alone.
        kernel, fake: also take whether backward will follow. If not, those outputs may be empty.
        reference: gives the results in plain PyTorch.
        backward: takes the arguments, the results' gradients, the saved outputs and whether each
            input needs a gradient. Gives a tensor or None for each input. A hook may have changed
            the strides of any tensor since forward.
        fake_gradient: makes a gradient as `backward` does, from its input.
        flops: of forward. Backward counts as twice that.
    """

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        *,
        inputs: int,
        results: int = 1,
        saved: int = 0,
        kernel: Callable[[Arguments, bool], Tensors],
        fake: Callable[[Arguments, bool], Tensors],
        reference: Callable[[Arguments], Tensors],
        backward: Callable[[Arguments, Tensors, Tensors, Sequence[bool]], Tensors],
        fake_gradient: Callable[[Tensor], Tensor] = lambda x: x.new_empty(x.shape),
        flops: Callable[[Arguments], int],
    ) -> None:
        self.arguments, self.reference = arguments, reference
        self.inputs, self.results, self.saved = inputs, results, saved
        schema = _schema(arguments)
        self.tensors = sum(field.startswith("Tensor") for field in schema)
        assert all(field.startswith("Tensor") for field in schema[: self.tensors])
        self.overload = _define(
            name,
            [*schema, "bool training"],
            results + saved,
            kernel=lambda *flat: kernel(arguments(*flat[:-1]), flat[-1]),
            fake=lambda *flat: fake(arguments(*flat[:-1]), flat[-1]),
            flops=lambda *flat: flops(arguments(*flat[:-1])),
        )

        def wanted(grads: Tensors, needs: Sequence[bool]) -> Tensors:
            return [grad if needed else None for grad, needed in zip(grads, needs, strict=True)]

        upstream = [f"Tensor? grad_{i}" for i in range(results)]
        kept = [f"Tensor saved_{i}" for i in range(saved)]
        self.backward = _define(
            f"{name}_backward",
            [*upstream, *kept, *schema, "bool[] needs"],
            inputs,
            kernel=lambda *flat: wanted(backward(*self._split(flat)), flat[-1]),
            fake=lambda *flat: [
                fake_gradient(x) if needed else None
                for x, needed in zip(self._split(flat)[0], flat[-1], strict=False)
            ],
            flops=lambda *flat: 2 * flops(self._split(flat)[0]),
        )
        # A class of its own names the operator in `grad_fn` and in profiles.
        self.function: Any = type(name, (_Function,), {})
        for suffix, choose in ("", self._forward), ("_backward", self._backward):
            _LIBRARY.impl(name + suffix, choose, "Autograd", with_keyset=True)
        OPERATORS[name] = self

    def __call__(self, arguments: Arguments) -> Tensors:
        return _as_tuple(self.overload(*arguments, False))[: self.results]

    def _split(self, flat: Tensors) -> tuple[Arguments, Tensors, Tensors, Sequence[bool]]:
        first = self.results + self.saved
        upstream, saved = flat[: self.results], flat[self.results : first]
        return self.arguments(*flat[first:-1]), upstream, saved, flat[-1]

    # After a graph break, `torch.compile` would otherwise trace what the dispatcher calls.
    @eager
    def _forward(self, keys: Any, *flat: Any) -> Any:
        inputs = [x for x in flat[: self.inputs] if x is not None]
        if is_transformed(inputs):
            results = self.reference(self.arguments(*flat[:-1]))
            return _as_outputs([*results, *(results[0].new_empty(0) for _ in range(self.saved))])
        if _needs_gradient(inputs):
            return self.function.apply(self, _below_autograd(keys), *flat[:-1])
        return self.overload.redispatch(_below_autograd(keys), *flat)

    @eager
    def _backward(self, keys: Any, *flat: Any) -> Any:
        tensors = flat[: self.results] + flat[self.results + self.saved :][: self.inputs]
        inputs = [x for x in tensors if x is not None]
        if is_transformed(inputs) or _needs_gradient(inputs):
            return _as_outputs(self._differentiate_reference(*self._split(flat)))
        return self.backward.redispatch(_below_autograd(keys), *flat)

    def _differentiate_reference(
        self, arguments: Arguments, upstream: Tensors, _: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        again, flat = torch.is_grad_enabled(), list(arguments)
        chosen = [i for i, needed in enumerate(needs) if needed]
        with torch.enable_grad():
            # Fresh aliases keep an input that repeats, or depends on another, from counting twice.
            for i in chosen:
                x = flat[i]
                flat[i] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            results = self.reference(self.arguments(*flat))
            pairs = zip(results, upstream, strict=True)
            used = [(y, grad) for y, grad in pairs if grad is not None and y.requires_grad]
            grads = torch.autograd.grad(
                [y for y, _ in used],
                [flat[i] for i in chosen],
                [grad for _, grad in used],
                create_graph=again,
                materialize_grads=True,
            )
        found = dict(zip(chosen, grads, strict=True))
        return [found.get(i) for i in range(self.inputs)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Differentiable[Any], keys: Any, *arguments: Any) -> Any:
        outputs = operator.overload.redispatch(keys, *arguments, True)
        saved = _as_tuple(outputs)[operator.results :]
        ctx.operator, ctx.scalars = operator, arguments[operator.tensors :]
        ctx.save_for_backward(*saved, *arguments[: operator.tensors])
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Any:
        operator, needs = ctx.operator, ctx.needs_input_grad
        upstream, grads = upstream[: operator.results], ()
        if any(grad is not None for grad in upstream):
            wanted = needs[2 : 2 + operator.inputs]
            grads = operator.backward(*upstream, *ctx.saved_tensors, *ctx.scalars, wanted)
            grads = _as_tuple(grads)
        return None, None, *grads, *[None] * (len(needs) - len(grads) - 2)


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether a `torch.func` transform wraps the tensors, or one has a forward-mode tangent."""
    return torch.func.debug_unwrap(tensors[0], recurse=False) is not tensors[0] or any(
        unpack_dual(x).tangent is not None for x in tensors
    )


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _below_autograd(keys: Any) -> Any:
    return keys.remove(keys.highestPriorityTypeId())


def _schema(arguments: type) -> list[str]:
    return [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in get_type_hints(arguments).items()]


def _as_tuple(outputs: Any) -> Any:
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _as_outputs(tensors: Tensors) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def _define(
    name: str,
    schema: list[str],
    outputs: int,
    *,
    kernel: Callable[..., Tensors],
    fake: Callable[..., Tensors],
    flops: Callable[..., int],
) -> Any:
    _LIBRARY.define(f"{name}({', '.join(schema)}) -> ({', '.join(['Tensor'] * outputs)})")
    packet = getattr(torch.ops.hopgt, name)
    overload = packet.default

    def one_at_a_time(info: Any, dims: Sequence[Any], *flat: Any) -> tuple[Any, Any]:
        def entry(i: int) -> Any:
            pairs = zip(flat, dims, strict=True)
            chosen = (x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs)
            return _as_tuple(overload(*chosen))

        columns = list(zip(*map(entry, range(info.batch_size)), strict=True))
        if any(x is not None and x.shape != column[0].shape for column in columns for x in column):
            raise RuntimeError(f"{name}: vmap needs results of one shape, and these differ")
        stacked = [None if column[0] is None else torch.stack(column) for column in columns]
        return _as_outputs(stacked), _as_outputs([None if x is None else 0 for x in stacked])

    run = eager(lambda *flat: _as_outputs(kernel(*flat)))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, lambda *flat: _as_outputs(fake(*flat)), lib=_LIBRARY)
    torch.library.register_vmap(overload, one_at_a_time, lib=_LIBRARY)
    register_flops(packet, lambda *flat, out_val=None: flops(*flat))
    return overload
