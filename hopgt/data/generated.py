"""A generated bibliography, for a first run and for tests at any size."""

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from hopgt.checks import Checks
from hopgt.data.fields import set_labels, set_relations

NUM_CLASSES = 4
NUM_FEATURES = 16
NODE_SHARES = {"author": 0.3, "paper": 0.5, "term": 0.19, "venue": 0.01}
# How far a node's features lean towards its field, in standard deviations.
FEATURE_SIGNAL = {"author": 0.3, "paper": 0.0, "term": 3.0}
# Each relation's share of the edges, and the share of its edges drawn within one field.
RELATIONS = {
    ("author", "writes", "paper"): (0.3, 0.9),
    ("paper", "mentions", "term"): (0.6, 0.8),
    ("paper", "published_in", "venue"): (0.1, 0.3),
}


def generate_graph(
    num_nodes: int = 2_000,
    num_edges: int = 20_000,
    *,
    labelled_share: float = 1.0,
    directed: bool = False,
    seed: int = 0,
) -> HeteroData:
    """Authors, papers, terms and venues, with the fields that `read_tables` gives.

    An author's label is a field of research. Only terms, two hops away, show it clearly in their
    features. `num_edges` counts the reverses, which `directed` leaves out. `labelled_share` is
    the share of the authors that have a label.
    """
    check = Checks("generate_graph")
    check.integer("num_nodes", num_nodes, lowest=100)
    check.integer("num_edges", num_edges)
    check.number("labelled_share", labelled_share, 0, 1)
    generator = torch.Generator().manual_seed(seed)

    data, fields = HeteroData(), {}
    for node_type, count in zip(NODE_SHARES, _portions(num_nodes, NODE_SHARES), strict=True):
        store = data[node_type]
        store.num_nodes = count
        store.ids = [f"{node_type[0]}{row}" for row in range(count)]
        field = fields[node_type] = torch.randperm(count, generator=generator) % NUM_CLASSES
        if node_type in FEATURE_SIGNAL:
            store.x = torch.randn(count, NUM_FEATURES, generator=generator)
            store.x[torch.arange(count), field] += FEATURE_SIGNAL[node_type]
            store.feature_names = [f"x{column}" for column in range(NUM_FEATURES)]

    shares = {relation: share for relation, (share, _) in RELATIONS.items()}
    relations = {
        relation: _draw_edges(
            fields[relation[0]], fields[relation[2]], count, RELATIONS[relation][1], generator
        )
        for relation, count in zip(RELATIONS, _portions(num_edges // 2, shares), strict=True)
    }
    set_relations(data, relations, directed)

    y = fields["author"]
    y[torch.randperm(len(y), generator=generator)[round(labelled_share * len(y)) :]] = -1
    if (y >= 0).any():
        set_labels(data["author"], y, [f"field{i}" for i in range(NUM_CLASSES)], None, seed)
    return data


def _portions(total: int, shares: dict) -> list[int]:
    rest = [round(total * share) for share in list(shares.values())[1:]]
    return [total - sum(rest), *rest]


def _draw_edges(
    source_field: Tensor, field: Tensor, count: int, loyalty: float, generator: torch.Generator
) -> Tensor:
    """Every source gets an equal number of edges, a share `loyalty` of them into its own field."""
    source = torch.arange(count) % len(source_field)
    sizes = field.bincount(minlength=NUM_CLASSES)
    wanted = source_field[source]
    loyal = (torch.rand(count, generator=generator) < loyalty) & (sizes[wanted] > 0)
    first = (sizes.cumsum(0) - sizes)[wanted].where(loyal, 0)
    choices = sizes[wanted].where(loyal, len(field))
    place = first + torch.randint(2**62, (count,), generator=generator) % choices
    return torch.stack([source, field.argsort(stable=True)[place]])
