"""PointNet++ (Qi et al., 2017) tells flat clouds from long ones. It needs no pyg-lib."""

import torch
import torch.nn.functional as F
from torch_geometric.nn import MLP, PointNetConv, global_max_pool

from hopgt import fps, radius  # Was: from torch_geometric.nn import fps, radius

EXTENTS = torch.tensor([[1, 1, 0.1], [0.3, 0.3, 1]])


def clouds(count, points=128):
    labels, batch = torch.randint(2, [count]), torch.arange(count).repeat_interleave(points)
    return torch.rand(len(batch), 3) * EXTENTS[labels[batch]], batch, labels


class SetAbstraction(torch.nn.Module):
    """Keeps a quarter of the points, and gives each a summary of the ball around it."""

    def __init__(self, r, channels):
        super().__init__()
        self.r, self.conv = r, PointNetConv(MLP(channels, norm=None), add_self_loops=False)

    def forward(self, x, pos, batch):
        kept = fps(pos, batch, ratio=0.25)
        edge_index = radius(pos, pos[kept], self.r, batch, batch[kept]).flip(0)
        return self.conv((x, None), (pos, pos[kept]), edge_index), pos[kept], batch[kept]


class PointNet2(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = SetAbstraction(0.2, [3, 16, 16]), SetAbstraction(0.5, [19, 32])
        self.head = torch.nn.Linear(32, 2)

    def forward(self, pos, batch):
        x, _, batch = self.coarse(*self.fine(None, pos, batch))
        return self.head(global_max_pool(x, batch))


torch.manual_seed(0)
model = PointNet2()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    pos, batch, labels = clouds(16)
    optimizer.zero_grad()
    F.cross_entropy(model(pos, batch), labels).backward()
    optimizer.step()

pos, batch, labels = clouds(100)
print(f"accuracy: {(model.eval()(pos, batch).argmax(1) == labels).float().mean():.2f}")
