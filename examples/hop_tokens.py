"""Hop tokens in a model of one's own.

A node's label is the majority sign among the nodes exactly three hops away, which one layer reads.
"""

import torch

import hopgt

torch.manual_seed(0)
nodes, width = 2000, 16
x, edge_index = torch.randn(nodes, 1), torch.randint(nodes, (2, 3 * nodes))
hops = hopgt.hop_partition(edge_index, 3, num_nodes=nodes)
member, row = hops.edge_index(3)
y = (torch.zeros(nodes).index_add(0, row, x[member, 0]) > 0).long()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(1, width)
        self.tokens = hopgt.nn.HopAttention(width, heads=2)
        self.head = torch.nn.Linear(4 * width, 2)

    def forward(self, x, hops):
        return self.head(self.tokens(self.embed(x), hops).flatten(1))


model = Model()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(80):
    rows = torch.randint(1500, [256])  # A mini-batch of the training nodes.
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x, hops[rows]), y[rows]).backward()
    optimizer.step()
print(f"test accuracy: {(model(x, hops[1500:]).argmax(1) == y[1500:]).float().mean():.2f}")
