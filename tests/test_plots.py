import pytest
import torch
from matplotlib.image import imread

from hopgt.data import generate_graph
from hopgt.train import plots, storage, train
from tests.test_training import QUICK


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_run_gets_its_pictures_whatever_its_classes_are_called(tmp_path, multi_label):
    data = generate_graph(200, 800)
    data["author"].classes = ["$5 to $10", r"$\unknown{$", "_hidden", "long " * 50]
    if multi_label:
        data["author"].y = torch.rand(60, 4).round()
    train(data, **QUICK, epochs=2, out=tmp_path, plots=True)
    assert all(
        imread(tmp_path / name).std() > 0.01
        for name in (storage.CURVES, storage.CONFUSION, storage.MAP)
    )
    train(data, **QUICK, epochs=1, out=tmp_path, overwrite=True)
    assert not list(tmp_path.glob("*.png"))


def test_a_users_picture_is_not_replaced(tmp_path):
    (tmp_path / "curves.png").write_text("mine")
    with pytest.raises(FileExistsError, match=r"curves\.png"):
        train(generate_graph(100, 400), **QUICK, epochs=1, out=tmp_path, plots=True)
    assert (tmp_path / "curves.png").read_text() == "mine"


def test_the_confusion_matrix_has_a_row_for_each_true_class():
    y, decided = torch.tensor([0, 0, 0, 1]), torch.tensor([0, 1, 1, 1])
    (axes,) = plots.confusion(decided, y, ["a", "b"], "").axes
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "1",
        (1, 0): "2",
        (1, 1): "1",
    }


def test_a_class_without_test_nodes_has_no_row():
    (axes,) = plots.confusion(torch.tensor([0, 2]), torch.tensor([0, 0]), [*"abc"], "").axes
    assert (texts(axes.get_yticklabels()), texts(axes.get_xticklabels())) == (["a"], ["a", "c"])


def test_rare_classes_share_a_row_and_a_colour():
    y, names = torch.cat([torch.arange(50), torch.tensor([49])]), [f"_{n}" for n in range(50)]
    (axes,) = plots.confusion(y, y, names, "").axes
    assert texts(axes.get_yticklabels()) == [*names[:19], "_49", plots.OTHER]
    (legend,) = plots.embedding_map(torch.randn(51, 4), y, names, "").legends
    assert texts(legend.get_texts()) == [*names[:8], "_49", plots.OTHER]


@pytest.mark.parametrize("embeddings", [torch.randn(1, 4), torch.ones(9, 4), torch.randn(4, 1)])
def test_a_map_has_a_dot_for_each_node_however_few_or_alike(embeddings):
    (axes,) = plots.embedding_map(embeddings, torch.zeros(len(embeddings)).long(), ["a"], "").axes
    assert len(axes.collections[0].get_offsets()) == len(embeddings)
