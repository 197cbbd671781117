from torch import Tensor

# Records are tuples in the order of the C++ struct's fields.
Record = tuple[object, ...]

class Trail: ...

def instruction_sets() -> list[str]: ...
def group_edges(edge_index: Tensor, grouped: Record, threads: int, /) -> None: ...
def count_hops(
    graph: Record, targets: Tensor, keep: int, counts: Tensor, threads: int, /
) -> Trail: ...
def fill_hops(
    graph: Record,
    targets: Tensor,
    trail: Trail,
    keep: int,
    seed: int,
    sets: Record,
    threads: int,
    /,
) -> None: ...
def fill_relations(
    graph: Record,
    edge_type: Tensor | None,
    targets: Tensor,
    sets: Record,
    relations: Tensor,
    threads: int,
    /,
) -> None: ...
def attention_forward(
    problem: Record,
    z: Tensor,
    softmax: Tensor,
    threads: int,
    /,
) -> None: ...
def attention_backward(
    problem: Record,
    z: Tensor,
    softmax: Tensor,
    dz: Tensor,
    grads: Record,
    threads: int,
    /,
) -> None: ...
def knn(problem: Record, threads: int, /) -> None: ...
def selective_scan_forward(
    inputs: Record,
    cu_seqlens: Tensor | None,
    softplus: bool,
    reverse: bool,
    y: Tensor,
    last_state: Tensor | None,
    checkpoints: Tensor | None,
    threads: int,
    /,
) -> None: ...
def selective_scan_backward(
    inputs: Record,
    cu_seqlens: Tensor | None,
    softplus: bool,
    reverse: bool,
    grad_y: Tensor,
    grad_last_state: Tensor | None,
    checkpoints: Tensor,
    grads: Record,
    threads: int,
    /,
) -> None: ...
def causal_conv_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    y: Tensor,
    threads: int,
    /,
) -> None: ...
def causal_conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    reverse: bool,
    grad_y: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    threads: int,
    /,
) -> None: ...
