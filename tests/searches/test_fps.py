"""The contract of `fps`, on every kernel."""

import pytest
import torch

import hopgt
from tests.searches.knn_cases import CLOUDS


def assert_exact(device, x, batch=None, ratio=0.5):
    found = hopgt.fps(x.to(device), None if batch is None else batch.to(device), ratio, False)
    assert torch.equal(found.cpu(), hopgt.reference.fps(x, batch, ratio, False))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_known_samples(search_device, backend):
    x = torch.tensor([4.0, 0, 8, 5, 1, 4], device=search_device)
    batch = torch.tensor([7, 2, 7, 2, 2, 7], device=search_device)
    with hopgt.use_backend(backend):
        assert hopgt.fps(x, None, 1, False).tolist() == [0, 1, 2, 3, 4, 5]
        assert hopgt.fps(x, batch, 0.5, False).tolist() == [1, 3, 0, 2]
        assert hopgt.fps(x.new_ones(4, 2, 3), None, 1, False).tolist() == [0, 1, 2, 3]
        assert hopgt.fps(x.new_ones(3, 0), None, 1, False).tolist() == [0, 1, 2]
        assert len(hopgt.fps(x.new_ones(100, 1), None, 0.07)) == 7
        assert len(hopgt.fps(x, None, 1e-300)) == 1
        assert hopgt.fps(x[:0]).shape == (0,)


@pytest.mark.parametrize("cloud", CLOUDS)
def test_hard_clouds(search_device, cloud):
    assert_exact(search_device, CLOUDS[cloud](300, 3), ratio=0.15)


@pytest.mark.parametrize(("cloud", "width"), [("gaussian", 3), ("grid", 5), ("gaussian", 40)])
def test_a_deep_tree_and_a_ragged_batch(threads, cloud, width):
    batch = torch.repeat_interleave(torch.tensor([2100, 1, 0, 32, 33, 256, 257]))
    x = CLOUDS[cloud](len(batch), width)
    assert_exact("cpu", x, batch[torch.randperm(len(batch))], 0.2)
    assert_exact("cpu", x, None, 0.1)


def test_a_random_start_is_uniform_and_follows_the_seed(search_device):
    batch = torch.arange(1200, device=search_device) // 4
    x, samples = batch.float(), []
    for operator in hopgt.fps, hopgt.reference.fps:
        torch.manual_seed(3)
        samples.append(operator(x, batch, 0.25))
    assert torch.equal(*samples)
    assert (samples[0] % 4).bincount().min() > 50
    assert not torch.equal(hopgt.fps(x, batch, 0.25), samples[0])


def test_bad_input_names_its_cause(search_device):
    x = torch.randn(5, 2, device=search_device)
    for ratio in 0, -1, 1.01, torch.nan:
        with pytest.raises(ValueError, match="fps: expected ratio to lie in"):
            hopgt.fps(x, ratio=ratio)
    x[2, 0] = torch.nan
    with pytest.raises(ValueError, match="fps: expected x to be finite"):
        hopgt.fps(x)
