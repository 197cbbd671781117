"""Other ways to find hop sets. Each takes (edge_index, num_nodes, targets, num_hops)."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch


def scipy_product(edge_index, num_nodes, targets, num_hops):
    source, destination = edge_index.numpy()
    adjacency = sp.csr_array((np.ones(len(source), bool), (destination, source)), (num_nodes,) * 2)
    seen = frontier = sp.eye_array(num_nodes, dtype=bool, format="csr")[targets.numpy()]
    levels = [frontier]
    for hop in range(num_hops):
        frontier = (frontier @ adjacency) > seen
        levels.append(frontier)
        if hop + 1 < num_hops:
            seen = seen + frontier
    return levels


def graphblas_product(edge_index, num_nodes, targets, num_hops):
    gb = pytest.importorskip("graphblas")
    gb.ss.config["nthreads"] = torch.get_num_threads()
    source, destination = edge_index.numpy()
    adjacency = gb.Matrix.from_coo(destination, source, True, nrows=num_nodes, ncols=num_nodes)
    frontier = gb.Matrix.from_coo(np.arange(len(targets)), targets.numpy(), True, ncols=num_nodes)
    seen, levels = frontier.dup(), [frontier]
    for hop in range(num_hops):
        frontier = frontier.mxm(adjacency, gb.semiring.any_pair[bool]).new(mask=~seen.S)
        levels.append(frontier)
        if hop + 1 < num_hops:
            seen(frontier.S) << True
    return levels


def dense_product(edge_index, num_nodes, targets, num_hops):
    """In NumPy, whose calls cost less than torch's."""
    source, destination = edge_index.numpy()
    adjacency = np.zeros((num_nodes, num_nodes), np.float32)
    adjacency[destination, source] = 1
    seen = targets.numpy()[:, None] == np.arange(num_nodes)
    levels = [seen]
    for _ in range(num_hops):
        levels.append((levels[-1].astype(np.float32) @ adjacency > 0) > seen)
        seen = seen | levels[-1]
    return levels


def edge_masks(edge_index, num_nodes, targets, num_hops):
    """The search of PyG's `k_hop_subgraph`: a pass over the edges for each hop and target."""
    source, destination = edge_index.numpy()
    seen = targets.numpy()[:, None] == np.arange(num_nodes)
    levels = [seen]
    for _ in range(num_hops):
        reached = np.zeros_like(seen)
        for row, frontier in zip(reached, levels[-1], strict=True):
            row[source[frontier.take(destination)]] = True
        levels.append(reached > seen)
        seen = seen | reached
    return levels


def adjacency_matrix(edge_index, num_nodes):
    """Sparse, with a row per source."""
    ones = torch.ones(edge_index.size(1), device=edge_index.device)
    shape = num_nodes, num_nodes
    return torch.sparse_coo_tensor(edge_index, ones, shape, check_invariants=False).coalesce()


def dense_frontiers(adjacency, targets, num_hops):
    """A product a hop, on a [nodes, targets] mask."""
    frontier = torch.arange(adjacency.size(0), device=targets.device)[:, None] == targets
    seen, levels = frontier.clone(), [frontier]
    for _ in range(num_hops):
        frontier = ((adjacency @ frontier.to(adjacency.dtype)) > 0) > seen
        seen |= frontier
        levels.append(frontier)
    return levels


def sparse_times_dense(edge_index, num_nodes, targets, num_hops):
    adjacency = adjacency_matrix(edge_index, num_nodes).to_sparse_csr()
    return dense_frontiers(adjacency, targets, num_hops)


def tensor_core_product(edge_index, num_nodes, targets, num_hops):
    padded = -(-num_nodes // 64) * 64
    adjacency = edge_index.new_zeros(padded, padded, dtype=torch.bfloat16)
    adjacency[edge_index[0], edge_index[1]] = 1
    padding = targets.new_full([-len(targets) % 64], -1)
    return dense_frontiers(adjacency, torch.cat([targets, padding]), num_hops)


def sparse_times_sparse(edge_index, num_nodes, targets, num_hops):
    """Gives the nodes within each distance, which spares it a difference of sparse matrices."""
    loops = torch.arange(num_nodes, device=targets.device).expand(2, -1)
    step = adjacency_matrix(torch.cat([edge_index.flip(0), loops], 1), num_nodes)
    balls = [adjacency_matrix(loops, num_nodes).index_select(0, targets).coalesce()]
    for _ in range(num_hops):
        balls.append(torch.sparse.mm(balls[-1], step))
    return balls


def sizes_of_levels(levels):
    """The pairs at each hop, from any peer's result."""
    if isinstance(levels[0], np.ndarray):
        return [np.count_nonzero(level) for level in levels]
    if not torch.is_tensor(levels[0]):
        return [level.nnz if sp.issparse(level) else level.nvals for level in levels]
    if levels[0].is_sparse:
        return np.diff([0, *(ball._nnz() for ball in levels)]).tolist()
    return [int(level.count_nonzero()) for level in levels]
