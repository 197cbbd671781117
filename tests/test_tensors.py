"""Tensors of any kind reach the kernels by their values, and the results are ordinary tensors."""

import pytest
import torch

import hopgt

PATH = torch.tensor([[0, 1], [1, 2]])


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "disguise",
    [
        torch.clone,
        torch.nn.Parameter,
        lambda x: x.as_subclass(Subclass),
        lambda x: torch._neg_view(-x),
        lambda x: torch.cat([x + 1, x])[len(x) :],
        torch.Tensor.to_sparse,
    ],
    ids=["plain", "parameter", "subclass", "negated", "offset", "sparse"],
)
def test_a_tensor_is_read_by_its_values(disguise):
    x, y = torch.randn(40, 5), torch.randn(3, 5)
    assert torch.equal(hopgt.knn(disguise(x), y, 4), hopgt.reference.knn(x, y, 4))


def test_a_tensor_that_no_kernel_takes_gets_the_operators_error():
    with pytest.raises(ValueError, match="y to be on the device of x"):
        hopgt.knn(torch.ones(3, 2), torch.ones(3, 2, device="meta"), 1)
    with pytest.raises(TypeError, match="edge_index to have dtype"):
        hopgt.hop_partition(PATH.short(), 1)


def test_small_results_are_ordinary_tensors(tmp_path):
    hops = hopgt.hop_partition(PATH, 1)
    results = [*hopgt.knn_graph(torch.randn(9, 2), 2, return_distance=True), *hops._sets]
    torch.save(results, tmp_path / "results")
    torch.testing.assert_close(torch.load(tmp_path / "results"), results, rtol=0, atol=0)
    for result in results:
        assert type(result) is torch.Tensor
        assert result.stride() == torch.empty(result.shape).stride()
        assert torch.equal(result.clone().add_(1), result.share_memory_().add_(1))
    assert hopgt.hop_partition(PATH, 1).counts.resize_(100_000).numel() == 100_000


def test_a_transformed_function_searches_tensors_that_it_captured():
    edge_index, x = torch.randint(500, (2, 1500)), torch.randn(900, 4)

    def search(weight):
        hops, edges = hopgt.hop_partition(edge_index, 4), hopgt.knn_graph(x, 5)
        return weight, [*hops._sets, edges]

    weight = torch.ones(())
    found = torch.func.grad(search, has_aux=True)(weight)[1]
    torch.testing.assert_close(found, search(weight)[1], rtol=0, atol=0)
