"""The settings that `train` uses where the caller gives none: by the graph, or from a preset."""

import json
from collections.abc import Collection
from importlib.resources import files
from typing import Any

from hopgt.models import GraphModel, H2Gormer
from hopgt.ops import hop_partition
from hopgt.settings import Names
from hopgt.train.task import Task

PRESETS = files("hopgt.train") / "presets.json"
ANY_GRAPH = {"label_walks": 8, "walk_profiles": True, "bias_gain": 0.1, "patience": 15}
MANY_RELATIONS = 10
MOST_HOPS, LARGE_SET, PROBES = 3, 500, 64


def preset_settings(model: str, name: str) -> dict[str, Any]:
    """The preset "paper" changes nothing, and so gives the model as its class builds it."""
    presets = {"paper": {}, **json.loads(PRESETS.read_text()).get(model, {})}
    if name not in presets:
        raise ValueError(f"expected a preset of {model} among {list(presets)}, got {name!r}")
    return presets[name]


def ruled_settings(model: type[GraphModel]) -> Names:
    """Those of `ANY_GRAPH`, and what `graph_defaults` may choose."""
    inputs = "mute", "featureless", "input_dropout", "input_l2", "penalize_vectors"
    return (*ANY_GRAPH, *inputs, *["hops", "token_gain"] * (model is H2Gormer))


def graph_defaults(
    model: type[GraphModel], task: Task, given: Collection[str], walks: bool
) -> dict[str, Any]:
    """`given` is what the caller set, and `walks` whether the label walks predict anything."""
    chosen = {} if "featureless" in given else _inputs(task)
    if not walks and chosen.pop("mute", None):
        chosen["penalize_vectors"] = True  # Only the vectors can then tell those nodes apart.
    if model is H2Gormer:
        chosen["token_gain"] = 0.1  # At full strength the tokens overfit before the encoder learns.
        if not {"hops", "max_per_hop"} & {*given}:
            chosen["hops"] = _hops(task)
    return chosen


def _inputs(task: Task) -> dict[str, Any]:
    """Learned vectors memorise the training nodes, once there are more of them than labels."""
    graph, targets = task.graph, task.train.targets
    types = graph.schema.node_types
    featureless = [node_type for node_type in types if not node_type.num_features]
    crowded = [t.name for t in featureless if t.num_nodes >= len(targets)]
    own_types = graph.node_type[targets].unique()
    if all(types[number].num_features for number in own_types.tolist()):
        return {"mute": crowded}
    incoming = graph.of_same_types(targets)[graph.edge_index[1]]
    if featureless == types and len(graph.edge_type[incoming].unique()) >= MANY_RELATIONS:
        # A node's relations then describe it, in too few numbers to need holding back.
        return {"featureless": "degree", "input_dropout": 0.0, "input_l2": 0.0}
    # A target's own vector is of use only if it is a training node.
    own = [types[number].name for number in own_types.tolist() if not types[number].num_features]
    return {"penalize_vectors": True, "mute": own if len(own) < len(types) else []}


def _hops(task: Task) -> int:
    """Stops before the first hop with large sets, whose token is much the same for all nodes."""
    graph, targets = task.graph, task.train.targets
    probes = targets[:: -(-len(targets) // PROBES)]
    hops = hop_partition(graph.edge_index, MOST_HOPS, num_nodes=graph.num_nodes, targets=probes)
    small = hops.counts[:, 2:].float().mean(0) < LARGE_SET
    return 1 + int(small.cumprod(0).sum())
