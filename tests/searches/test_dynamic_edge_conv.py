import pytest
import torch
import torch_geometric

import hopgt


@pytest.mark.parametrize("aggr", ["max", "mean"])
@pytest.mark.parametrize("bipartite", [False, True])
def test_dynamic_edge_conv_is_edge_conv_on_the_nearest_rows(aggr, bipartite):
    x, batch = torch.randn(30, 4, requires_grad=True), torch.arange(30) // 12
    y, batch_y = (torch.randn(9, 4), torch.arange(9) // 3) if bipartite else (x, batch)
    conv = hopgt.nn.DynamicEdgeConv(torch.nn.Linear(8, 5), 7, aggr)
    plain = torch_geometric.nn.EdgeConv(torch.nn.Linear(8, 5), aggr)
    plain.load_state_dict(conv.state_dict())
    expected = plain((x, y), hopgt.reference.knn(x, y, 7, batch, batch_y).flip(0))
    out = conv((x, y), (batch, batch_y)) if bipartite else conv(x, batch)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), x) for z in (out, expected)))
