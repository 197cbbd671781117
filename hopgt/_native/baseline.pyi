from torch import Tensor

# Records are tuples in the order of the C++ struct's fields.
Record = tuple[object, ...]

KNN_MOST_ROWS: int
MOST_TOKENS: int

class HopSearch: ...

def instruction_sets() -> list[str]: ...
def reset_route_log(on: bool, /) -> set[str]: ...
def index_bounds(indices: Tensor, threads: int, /) -> tuple[int, int]: ...
def prepare_hops(
    edge_index: Tensor,
    num_nodes: int,
    targets: Tensor | None,
    num_hops: int,
    keep: int,
    seed: int,
    with_ids: bool,
    threads: int,
    /,
) -> HopSearch: ...
def count_hops(
    search: HopSearch, targets: Tensor, counts: Tensor, starts: Tensor, threads: int, /
) -> tuple[int, int]: ...
def fill_hops(search: HopSearch, members: Tensor, bitmaps: Tensor, threads: int, /) -> None: ...
def fill_relations(
    search: HopSearch, members: Tensor, edge_type: Tensor | None, relations: Tensor, threads: int, /
) -> None: ...
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, out_rows: Tensor | None, threads: int, /
) -> None: ...
def matmul_beats_mkl() -> bool: ...
def edge_sets(
    edge_index: Tensor,
    num_nodes: int,
    counts: Tensor,
    grouped: Record,
    threads: int,
    /,
) -> bool: ...
def sets_forward(problem: Record, outputs: Record, threads: int, /) -> None: ...
def sets_backward(
    problem: Record,
    z: Tensor | None,
    statistics: Tensor,
    dz: Tensor,
    grads: Record,
    threads: int,
    /,
) -> None: ...
def token_attention_forward(
    qkv: Tensor, tokens: int, heads: int, out: Tensor, threads: int, /
) -> None: ...
def token_attention_backward(
    qkv: Tensor, tokens: int, heads: int, grad_out: Tensor, grad_qkv: Tensor, threads: int, /
) -> None: ...
def knn(problem: Record, threads: int, /) -> bool: ...
def join_lists(
    neighbors: Tensor,
    starts: Tensor,
    ends: Tensor,
    queries: Tensor,
    points: Tensor,
    threads: int,
    /,
) -> None: ...
def fps(problem: Record, threads: int, /) -> None: ...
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
def ssd_scan_forward(
    inputs: tuple[Tensor | None, ...],
    cu_seqlens: Tensor | None,
    blocks: int,
    y: Tensor,
    final: Tensor | None,
    checkpoints: Tensor | None,
    threads: int,
    /,
) -> None: ...
def ssd_scan_backward(
    inputs: tuple[Tensor | None, ...],
    cu_seqlens: Tensor | None,
    blocks: int,
    dy: Tensor,
    dfinal: Tensor | None,
    checkpoints: Tensor,
    grads: tuple[Tensor | None, ...],
    threads: int,
    /,
) -> None: ...
def decode_step(
    inputs: tuple[Tensor | None, ...],
    lowest: float,
    highest: float,
    y: Tensor,
    conv_state: Tensor,
    state: Tensor,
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
