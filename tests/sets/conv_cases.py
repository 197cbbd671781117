"""Compares a drop-in with PyG's layer of the same state dict."""

import torch
import torch_geometric.nn as pyg

import hopgt
from tests.support import assert_close


def twins(name, *args, **options):
    ours, theirs = (getattr(package, name)(*args, **options) for package in (hopgt.nn, pyg))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def flat(out):
    if isinstance(out, dict):
        return torch.cat([x.flatten() for _, x in sorted(out.items()) if x is not None])
    return out


def assert_same(ours, theirs, call, *inputs):
    """Compares `call(layer, *inputs)` and all its gradients with PyG's in float64."""
    results = []
    for layer, dtype in ((ours, torch.float32), (theirs.double(), torch.float64)):
        device = next(layer.parameters()).device
        leaves = [x.to(device, dtype).detach().requires_grad_() for x in inputs]
        out = flat(call(layer, *leaves))
        weights = torch.arange(out.numel(), device=device).cos().view_as(out)
        wanted = [*leaves, *layer.parameters()]
        grads = torch.autograd.grad((out * weights).sum(), wanted, materialize_grads=True)
        results.append([out, *grads])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, floor=1.0)


def forbid_message_passing(model):
    for layer in model.modules():
        if isinstance(layer, pyg.MessagePassing):
            layer.propagate = None
    return model


def adjacency(edges, values=None):
    values = torch.ones(edges.size(1)) if values is None else values
    size = 12, 12, *values.shape[1:]
    return torch.sparse_coo_tensor(edges.flip(0), values, size, check_invariants=True)
