"""Graph classification with GraphMamba on PyG mini-batches: does a graph have a hub?

The classes have about the same mean degree, so pooling the inputs alone cannot tell.
"""

import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool
from torch_geometric.utils import degree, to_undirected

from hopgt.nn import GraphMamba


def make_graph(has_hub):
    nodes = int(torch.randint(10, 30, []))
    edge_index = torch.stack([torch.arange(nodes), torch.randint(nodes, [nodes])])
    if has_hub:
        edge_index[1, : nodes // 2] = nodes - 1
    edge_index = to_undirected(edge_index)
    return Data(x=degree(edge_index[1], nodes)[:, None], edge_index=edge_index, y=has_hub)


class Classifier(torch.nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed = torch.nn.Linear(1, width)
        self.mamba = GraphMamba(width)
        self.head = torch.nn.Linear(width, 2)

    def forward(self, batch):
        h = self.mamba(self.embed(batch.x), batch.edge_index, batch.batch)
        return self.head(global_mean_pool(h, batch.batch))


torch.manual_seed(0)
graphs = [make_graph(number % 2) for number in range(400)]
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(10):
    for batch in DataLoader(graphs[:300], batch_size=30, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch.y).backward()
        optimizer.step()

test = Batch.from_data_list(graphs[300:])
print(f"test accuracy: {(model(test).argmax(1) == test.y).float().mean():.2f}")
