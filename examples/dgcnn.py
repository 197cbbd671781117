"""DGCNN (Wang et al., 2019) tells spheres from cubes. It needs no pyg-lib."""

import torch
import torch.nn.functional as F
from torch_geometric.nn import MLP, global_max_pool

from hopgt.nn import DynamicEdgeConv  # Was: from torch_geometric.nn import DynamicEdgeConv


def shapes(count, points=64):
    """Points on the surface of a sphere (label 0) or a cube (label 1), and the shape of each."""
    labels, batch = torch.randint(2, [count]), torch.arange(count).repeat_interleave(points)
    pos = torch.randn(len(batch), 3)
    return (
        torch.where(labels[batch, None] == 0, F.normalize(pos), F.normalize(pos, torch.inf)),
        batch,
        labels,
    )


class DGCNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = DynamicEdgeConv(MLP([2 * 3, 16, 16]), k=8)
        self.second = DynamicEdgeConv(MLP([2 * 16, 16]), k=8)  # Its graph follows the features.
        self.head = torch.nn.Linear(32, 2)

    def forward(self, pos, batch):
        first = self.first(pos, batch)
        return self.head(global_max_pool(torch.cat([first, self.second(first, batch)], 1), batch))


torch.manual_seed(0)
model = DGCNN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(30):
    pos, batch, labels = shapes(16)
    optimizer.zero_grad()
    F.cross_entropy(model(pos, batch), labels).backward()
    optimizer.step()

pos, batch, labels = shapes(100)
print(f"accuracy: {(model.eval()(pos, batch).argmax(1) == labels).float().mean():.2f}")
