"""KA-GMN's epoch on both back ends, and as the graph grows tenfold."""

import time

import pytest

import hopgt
from hopgt.data import generate_graph, read_tables
from hopgt.models import KAGMN
from hopgt.train import Feed, Task, Trainer, TrainSettings
from tests.support import real_graph


def trainer_for(data):
    model, settings = KAGMN(data, 4), TrainSettings(**KAGMN.training_defaults)
    feed = Feed(model, Task.of(data, model.flatten(data)), settings.batch_size)
    return Trainer(model, feed, settings, seed=0)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_epoch(measure, backend):
    """On 2,000 nodes, as the reference's scan takes a Python step per node."""
    trainer = trainer_for(generate_graph())
    with hopgt.use_backend(backend):
        name = "hopgt" if backend == "native" else backend
        last = measure("KA-GMN epoch, 2,000 nodes", name, trainer.epoch)
    assert last.val_loss < trainer.history[0].val_loss


def test_epoch_on_dblp(measure):
    trainer = trainer_for(read_tables(real_graph("dblp")))
    last = measure("KA-GMN epoch, DBLP", "hopgt", trainer.epoch)
    assert last.val_loss < trainer.history[0].val_loss


@pytest.mark.parametrize("scale", [1, 10])
def test_epoch_by_size(benchmark, capsys, scale):
    data = generate_graph(26_128 * scale, 239_566 * scale, labelled_share=0.2)
    start = time.perf_counter()
    trainer = trainer_for(data)
    seconds = benchmark.extra_info["search_seconds"] = time.perf_counter() - start
    with capsys.disabled():
        print(f"\n{scale} x DBLP's size: the searches take {seconds:.2f} s, once")
    benchmark.group = "KA-GMN epoch, multiples of DBLP's size"
    last = benchmark.pedantic(trainer.epoch, rounds=3, warmup_rounds=1)
    assert last.val_loss < trainer.history[0].val_loss
