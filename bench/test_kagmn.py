"""KA-GMN's epoch on both back ends, and as the graph grows tenfold."""

import json
import subprocess
import sys
import time
from statistics import median

import pytest

import hopgt
from hopgt.cli import use_huge_pages
from hopgt.data import generate_graph, read_tables
from hopgt.models import KAGMN
from hopgt.train import Feed, Task, Trainer, TrainSettings
from tests.support import ROOT, real_graph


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
    """In a fresh process with huge pages, as `hopgt train` runs."""

    def in_fresh_process():
        command = [sys.executable, "-m", "bench.test_kagmn", str(scale)]
        return json.loads(subprocess.check_output(command, cwd=ROOT))

    benchmark.group = "KA-GMN, a process of four epochs"
    report = benchmark.extra_info
    report |= benchmark.pedantic(in_fresh_process, rounds=1)
    with capsys.disabled():
        print(f"\n{scale} x DBLP's size: {report}")
    assert report["learned"]


def four_epochs(scale):
    data = generate_graph(26_128 * scale, 239_566 * scale, labelled_share=0.2)
    start = time.perf_counter()
    trainer = trainer_for(data)
    searches = time.perf_counter() - start
    first, *others = (trainer.epoch() for _ in range(4))
    return {
        "search_seconds": round(searches, 2),
        "seconds_per_epoch": round(median(epoch.seconds for epoch in others), 3),
        "learned": others[-1].val_loss < first.val_loss,
    }


if __name__ == "__main__":
    use_huge_pages()
    print(json.dumps(four_epochs(int(sys.argv[1]))))
