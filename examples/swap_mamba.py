"""hopgt's Mamba in place of mamba_ssm's, on the CPU, with sequences of any length packed in a row.

The task is to recall the first token of each sequence at its last step.
"""

import torch

from hopgt.nn import Mamba  # Was: from mamba_ssm import Mamba

torch.manual_seed(0)
embed, block, head = torch.nn.Embedding(5, 32), Mamba(d_model=32), torch.nn.Linear(32, 4)
optimizer = torch.optim.Adam(torch.nn.ModuleList([embed, block, head]).parameters(), lr=0.01)

for _ in range(100):
    lengths, first = torch.randint(2, 12, [64]), torch.randint(4, [64])
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    tokens = torch.full([int(lengths.sum())], 4).index_put([cu_seqlens[:-1]], first)

    optimizer.zero_grad()
    states = block(embed(tokens)[None], cu_seqlens=cu_seqlens)[0]
    logits = head(states[cu_seqlens[1:] - 1])
    torch.nn.functional.cross_entropy(logits, first).backward()
    optimizer.step()
print(f"accuracy: {(logits.argmax(1) == first).float().mean():.2f}")
