"""A PyG model on hopgt's GATv2Conv. Only the import differs."""

import torch
from torch_geometric.datasets import KarateClub

from hopgt.nn import GATv2Conv  # Was: from torch_geometric.nn import GATv2Conv


class GAT(torch.nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.first = GATv2Conv(features, 8, heads=4)
        self.second = GATv2Conv(32, classes)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


torch.manual_seed(0)
club = KarateClub()[0]
model = GAT(club.num_features, classes=4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(60):
    optimizer.zero_grad()
    logits = model(club.x, club.edge_index)
    torch.nn.functional.cross_entropy(logits, club.y).backward()
    optimizer.step()
print(f"training accuracy: {(logits.argmax(1) == club.y).float().mean():.2f}")
