import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Data, HeteroData

import hopgt
from hopgt.data import generate_graph
from hopgt.models import H2Gormer, encoder
from hopgt.models.scaling import apply_scaling, fit_scaling
from hopgt.ops.sets.sparse_rows import SparseRows
from tests.support import assert_close

SMALL = {"width": 16, "layers": 1}
NO_DROPOUT = {"dropout": 0.0, "input_dropout": 0.0}


@pytest.fixture
def data():
    return generate_graph(200, 800)


def gradients(model, *arguments):
    model.zero_grad()
    model(*arguments).square().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_models_need_only_torch():
    code = (
        "import sys, hopgt; hopgt.models.H2Gormer, hopgt.nn.HopAttention;"
        "assert not {'torch_geometric', 'pyarrow', 'safetensors'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "switch",
    [
        {},
        {"heterogeneous": False},
        {"transformer": False},
        {"position": False},
        {"encoder_only": True},
        {"encoder_layers": 0},
        {"featureless": "degree"},
        {"featureless": "both"},
        {"max_per_hop": 3, "heads": 2, "attention_dropout": 0.2},
    ],
    ids=str,
)
def test_every_parameter_learns_and_each_switch_acts(data, switch):
    torch.manual_seed(0)
    plain = H2Gormer(data, 4, **SMALL).eval()
    torch.manual_seed(0)
    model = H2Gormer(data, 4, **SMALL, **switch)
    model.projection.eval()  # Or both venues may be dropped.
    model(data, "author").square().sum().backward()
    assert not [name for name, p in model.named_parameters() if not p.grad.any()]
    assert torch.equal(model.eval()(data, "author"), plain(data, "author")) == (not switch)


def test_native_equals_reference(data):
    model = H2Gormer(data, 4, **SMALL).double().eval()
    native = model(data, "author"), gradients(model, data, "author")
    with hopgt.use_backend("reference"):
        assert_close(native[0], model(data, "author"))
        assert_close(native[1], gradients(model, data, "author"))


@pytest.mark.parametrize("settings", [{"hops": 2}, {"encoder_only": True}], ids=str)
def test_a_batch_reads_few_nodes_and_gives_the_whole_graphs_result(settings):
    data = generate_graph(4000, 6000)
    model = H2Gormer(data, 4, **SMALL, **settings, featureless="both").double().eval()
    targets = torch.tensor([7, 1500, 3, 7])
    batch = model.prepare(data, targets)
    assert sum(len(inputs.x) for inputs in batch.inputs.by_type) < 1000
    expected = model(data)[targets]
    assert_close(model(batch), expected)
    whole = torch.autograd.grad(expected.square().sum(), list(model.parameters()))
    assert_close(gradients(model, batch), torch.cat([grad.flatten() for grad in whole]))


def test_recomputed_layers_give_the_same_gradients(data, monkeypatch):
    model, results = H2Gormer(data, 4, **SMALL), []
    for threshold in (2**62, 0):
        monkeypatch.setattr(encoder, "RECOMPUTE_FROM", threshold)
        torch.manual_seed(1)
        results.append(gradients(model, generate_graph(600, 2000), "author"))
    assert_close(*results)


def test_ways_to_name_targets_agree(data):
    model, mask = H2Gormer(data, 4, **SMALL).eval(), data["author"].train_mask
    everything = model(data)
    assert everything.shape == (200, 4)
    assert_close(model(data, "paper"), everything[60:160])
    assert_close(model(data, ("author", mask)), everything[:60][mask])
    assert_close(model(data, ("paper", torch.tensor([5]))), everything[65:66])
    assert model(data, torch.tensor([], dtype=torch.int64)).shape == (0, 4)


def test_data_with_interleaved_types_equals_sorted_types():
    x, edge_index = torch.randn(30, 5), torch.randint(30, (2, 90))
    node_type, edge_type = torch.arange(30) % 3, torch.arange(90) % 2
    mixed = Data(x=x, edge_index=edge_index, node_type=node_type, edge_type=edge_type)
    order = node_type.argsort(stable=True)
    grouped = Data(
        x=x[order],
        edge_index=order.argsort()[edge_index],
        node_type=node_type[order],
        edge_type=edge_type,
    )
    model = H2Gormer(mixed, 2, **SMALL).eval()
    assert_close(model(mixed)[order], model(grouped))
    assert_close(model(mixed, order[:2]), model(grouped)[:2])


@pytest.mark.parametrize("num_edges", [0, 20])
@pytest.mark.parametrize("x", [None, torch.ones(9, 1), torch.eye(9).to_sparse()])
def test_plain_data(x, num_edges):
    data = Data(x=x, edge_index=torch.randint(9, (2, num_edges)), num_nodes=9)
    assert gradients(H2Gormer(data, 2, **SMALL), data).isfinite().all()


@pytest.mark.parametrize("featureless", ["learned", "degree"])
def test_types_without_nodes_or_incoming_edges(featureless):
    data = HeteroData()
    data["a"].x, data["none"].x = torch.randn(6, 3), torch.empty(0, 2)
    data["source"].num_nodes, data["nothing"].num_nodes = 4, 0
    data["source", "to", "a"].edge_index = torch.tensor([[0, 1, 3], [2, 2, 5]])
    data["none", "to", "a"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    model = H2Gormer(data, 2, **SMALL, **NO_DROPOUT, featureless=featureless)
    optimizer, y = torch.optim.Adam(model.parameters(), 0.02), torch.arange(6) % 2
    for _ in range(30):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data, "a"), y).backward()
        optimizer.step()
    assert torch.equal(model(data, "a").argmax(1), y)
    assert model(data, "source").isfinite().all()


@pytest.mark.parametrize("density", [0.03, 0.3, 1.0])
def test_scaling_ignores_units(density):
    x = torch.randn(300, 40) * (torch.rand(300, 40) < density)
    x[:, 0], x[:, 1], x[:, 2] = 7.1, 0, torch.randn(300)
    other = x * torch.logspace(-20, 20, 40)
    other[:, 2] = 1000 + 50 * x[:, 2]
    scaled = [apply_scaling(features, fit_scaling(features)) for features in (x, other)]
    assert isinstance(scaled[0], SparseRows) == (density < 0.1)
    first, second = (s.to_coo().to_dense() if density < 0.1 else s for s in scaled)
    assert_close(first, second)
    assert not first[:, :2].any()
    assert float(first.square().sum(1).mean()) == pytest.approx(1, rel=1e-5)


def test_sparse_product_equals_dense():
    x = torch.randn(50, 30) * (torch.rand(50, 30) < 0.05)
    rows = torch.tensor([4, 49, 4, 0, 17])
    sparse = apply_scaling(x, torch.tensor([[0.0], [1.0]]).expand(2, 30))[rows]
    weight = torch.randn(30, 7, requires_grad=True)
    actual, expected = sparse.times(weight, sparse.values), x[rows] @ weight
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(z.square().sum(), weight)[0] for z in (actual, expected)))


def test_state_dict_carries_the_scaling(data):
    model = H2Gormer(data, 4, **SMALL).eval()
    other = H2Gormer(generate_graph(200, 800, seed=1), 4, **SMALL).eval()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(data), model(data))


def test_features_can_get_gradients(data):
    data["term"].x = torch.eye(38).requires_grad_()
    H2Gormer(data, 4, **SMALL)(data, "author").sum().backward()
    assert data["term"].x.grad.any()


def test_autocast_is_close(data):
    data["term"].x = torch.eye(38)
    model = H2Gormer(data, 4, **SMALL).eval()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(data, "author")
    logits.sum().backward()
    assert_close(logits, model(data, "author"), 5e-2)


def test_bad_input_is_named(data):
    model = H2Gormer(data, 4, **SMALL)

    def refused(error, text, store, key, value):
        changed = data.clone()
        changed[store][key] = value
        with pytest.raises(error, match=text):
            model(changed)

    writes = "author", "writes", "paper"
    refused(IndexError, "author__writes__paper", writes, "edge_index", torch.tensor([[60], [0]]))
    refused(ValueError, "x of term to be finite", "term", "x", torch.full((38, 16), torch.nan))
    refused(ValueError, "expects 16 features for term", "term", "x", torch.ones(38, 3))
    refused(ValueError, "lacks the feature 'x0'", "term", "feature_names", ["size"])
    refused(ValueError, "know the node type 'city'", "city", "num_nodes", 3)
    refused(ValueError, "without `ids`", "venue", "num_nodes", 5)
    with pytest.raises(IndexError, match="targets"):
        model(data, ("author", torch.tensor([60])))
    with pytest.raises(TypeError, match="PyG graph"):
        model(torch.ones(3))
    with pytest.raises(ValueError, match="dropout to lie in"):
        H2Gormer(data, 4, dropout=1.5)
