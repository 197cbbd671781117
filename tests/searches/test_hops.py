import copy
import io
import pickle

import pytest
import torch

from hopgt import Hops, hop_partition
from tests import graphs
from tests.searches.test_hop_partition import assert_same_hops


def typed_graph(num_nodes):
    return {
        "edge_index": graphs.random_edges(num_nodes, 3 * num_nodes),
        "node_type": torch.randint(3, [num_nodes]),
        "edge_type": torch.randint(4, [3 * num_nodes]),
    }


@pytest.fixture
def hops():
    hops = hop_partition(num_hops=4, **typed_graph(200))
    assert len(hops._bitmaps) > 0
    return hops


def reload(hops):
    file = io.BytesIO()
    torch.save(hops, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "rows",
    [slice(5, 90, 3), [7, 7, -1, 0], 3, [], torch.arange(200) % 3 == 0, torch.tensor([9, 2]).int()],
)
@pytest.mark.parametrize("num_hops", [0, 4])
def test_a_slice_is_the_partition_of_its_targets(rows, num_hops):
    graph = typed_graph(200)
    targets = torch.atleast_1d(torch.arange(200)[rows])
    expected = hop_partition(num_hops=num_hops, targets=targets, **graph)
    assert_same_hops(hop_partition(num_hops=num_hops, **graph)[rows], expected)


@pytest.mark.parametrize("rows", [slice(9, 4, -2), [9, 7, 5]])
def test_a_mini_batch_allocates_only_for_its_own_rows(rows):
    hops = hop_partition(num_hops=1, **typed_graph(10_000))
    nbytes, expected = hops.nbytes, hops[torch.tensor([9, 7, 5])]
    with torch.profiler.profile(profile_memory=True) as profile:
        batch = hops[rows]
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10_000
    assert_same_hops(batch, expected)
    assert hops.nbytes == reload(hops.to("cpu")).nbytes == nbytes


def test_neighbors_and_edge_index_agree(hops):
    for hop in range(5):
        member, row = hops.edge_index(hop)
        assert member.dtype == torch.int64
        for i in range(0, 200, 17):
            assert torch.equal(hops.neighbors(i, hop), member[row == i])


@pytest.mark.parametrize(
    "call", [lambda h: h[[200]], lambda h: h.neighbors(0, 5), lambda h: h.edge_index(5)]
)
def test_positions_out_of_range(hops, call):
    with pytest.raises(IndexError, match="to lie in"):
        call(hops)


def test_cat_is_the_partition_of_the_union():
    parts = [typed_graph(size) for size in (150, 1, 40)]
    union = {name: torch.cat([part[name] for part in parts]) for name in ("node_type", "edge_type")}
    shifted = [part["edge_index"] + first for part, first in zip(parts, (0, 150, 151), strict=True)]
    assert_same_hops(
        Hops.cat([hop_partition(num_hops=3, **part) for part in parts]),
        hop_partition(torch.cat(shifted, 1), 3, **union),
    )


@pytest.mark.parametrize("clone", [reload, copy.deepcopy, lambda h: pickle.loads(pickle.dumps(h))])
def test_round_trip(hops, clone):
    assert_same_hops(clone(hops), hops)
    assert_same_hops(clone(hops[:0]), hops[:0])


@pytest.mark.parametrize(
    "name", ["targets", "counts", "node_type", "edge_type", "_starts", "_members", "_bitmaps"]
)
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:-1], lambda x: x ^ 2**20, lambda x: x.float(), lambda x: "text"],
    ids=["cut", "bit", "dtype", "type"],
)
def test_a_damaged_file_is_refused(hops, name, damage):
    vars(hops)[name] = damage(getattr(hops, name))
    with pytest.raises(ValueError, match="damaged"):
        reload(hops)


def test_later_changes_to_the_arguments_do_not_reach_it():
    targets, node_type = torch.tensor([0, 1]), torch.tensor([0, 1])
    hops = hop_partition(torch.tensor([[0], [1]]), 1, targets=targets, node_type=node_type)
    targets += 5
    node_type += 5
    assert hops.targets.tolist() == hops.node_type.tolist() == [0, 1]


@pytest.mark.parametrize("members", [(3, 2, 3), (1, 2, 2)])
def test_a_stored_set_with_a_changed_member_is_refused(members):
    hops = hop_partition(torch.tensor([[1, 2, 3], [0, 0, 0]]), 1, targets=torch.tensor([0]))
    hops._members[1:] = torch.tensor(members)
    with pytest.raises(ValueError, match="repeats a member"):
        pickle.loads(pickle.dumps(hops))
