"""How labels imply a task, and each task's scores and thresholds."""

import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch_geometric.data import Data

from hopgt.models import Graph, Schema
from hopgt.train import Task
from hopgt.train.kinds import Classification, MultiLabel, Regression

ROWS = torch.arange(300)


def task_of(y, task=None):
    data = Data(torch.randn(300, 1), torch.empty(2, 0).long(), y=y)
    data.train_mask, data.val_mask = ROWS < 200, ROWS >= 200
    return Task.of(data, Graph.of(data, Schema.of(data)), task=task)


@pytest.mark.parametrize(
    ("y", "task", "kind", "outputs"),
    [
        (ROWS % 3, None, Classification, 3),
        (ROWS / 7, None, Regression, 1),
        (torch.ones(300, 4), None, MultiLabel, 4),
        (ROWS % 3, "regression", Regression, 1),
        (ROWS % 3, "multilabel", MultiLabel, 3),
        (ROWS % 5 / 2, "classification", Classification, 5),
        (ROWS, "classification", Classification, 300),
    ],
)
def test_the_labels_or_the_caller_choose_the_task(y, task, kind, outputs):
    found = task_of(y, task).kind
    assert (type(found), found.outputs) == (kind, outputs)


@pytest.mark.parametrize(
    ("y", "task", "cause"),
    [
        (ROWS * 3, None, "300 different integers.*--task regression"),
        (torch.ones(300, 2), "regression", "one number for each node"),
        (torch.ones(300, 2), "classification", "one label for each node"),
        (1 / ROWS, None, "must be finite"),
        (ROWS % 2, "ranking", "a task among"),
    ],
)
def test_labels_that_fit_no_task_are_refused(y, task, cause):
    with pytest.raises(ValueError, match=cause):
        task_of(y, task)


def test_a_missing_quantity_is_unlabelled():
    task = task_of((ROWS + 0.5).where(ROWS % 2 == 0, torch.nan))
    assert task.kind.values(task.train.y).tolist() == pytest.approx(
        (ROWS[:200:2] + 0.5).tolist(), abs=1e-4
    )


@pytest.mark.parametrize("rare", [0, 1])
def test_the_rarer_of_two_classes_is_ranked_as_scikit_learn_does(rare):
    has = ROWS % 10 == 0
    y, margins = torch.where(has, rare, 1 - rare), (torch.randn(300) + has).round()
    logits = torch.zeros(300, 2).index_copy_(1, torch.tensor([rare]), margins[:, None])
    scores = task_of(y).kind.score(logits, y)
    assert scores["auc"] == pytest.approx(roc_auc_score(has, margins))
    assert scores["average_precision"] == pytest.approx(average_precision_score(has, margins))


@pytest.mark.parametrize(
    "kind", [Classification([*"ab"]), MultiLabel([*"ab"])], ids=["two classes", "labels"]
)
def test_a_threshold_gives_a_class_that_is_ranked_well_but_never_likely(kind):
    has = ROWS % 10 == 0
    logits = torch.stack([torch.zeros(300), 3.0 * has - 5], 1)
    y = has.long()
    if isinstance(kind, MultiLabel):
        logits, y = logits[:, [1, 1]], torch.stack([has, has], 1).float()
    assert kind.score(logits, y)["accuracy"] == pytest.approx(0.9)
    assert kind.score(logits, y, kind.fit_threshold(logits, y))["accuracy"] == 1


def test_a_regressions_errors_are_in_the_labels_units():
    kind = Regression([], shift=100.0, scale=10.0)
    scores = kind.score(torch.zeros(2, 1), kind.encode(torch.tensor([101.0, 93.0])))
    assert scores == pytest.approx({"mae": 4, "rmse": 5})


@pytest.mark.parametrize("task", [None, "regression"])
def test_negative_integers_are_labels(task):
    found = task_of(ROWS - 150, task)
    assert found.kind.values(found.train.y).round().tolist() == list(range(-150, 50))


def test_zeros_and_ones_as_floats_and_huge_integers_are_classes():
    assert task_of((ROWS % 2).float()).kind.classes == ["0", "1"]
    assert task_of(ROWS % 2 * 10**12).kind.classes == ["0", "1000000000000"]


def test_one_huge_label_does_not_set_the_scale():
    assert task_of((ROWS / 7).where(ROWS > 0, 1e9)).kind.scale < 10


def test_later_labels_may_be_written_as_pandas_does():
    scores = Classification(["0", "1"]).score_later(torch.eye(2), ROWS[:2], ["0.0", "1.0"], 0.0)
    assert scores["accuracy"] == 1
