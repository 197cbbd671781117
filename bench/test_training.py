"""An epoch's time, and the peak memory of a process that trains, as graphs grow."""

import json
import resource
import subprocess
import sys

import pytest

from hopgt.cli import use_huge_pages
from hopgt.data import generate_graph, read_tables
from hopgt.models import H2Gormer
from hopgt.train import Feed, Task, Trainer, TrainSettings, train
from tests.support import ROOT, real_graph

# Nodes, edges, the share of the authors that is labelled, and settings.
SIZES = {
    "DBLP's size": (26_128, 239_566, 0.2, {}),
    "10 x DBLP": (261_280, 2_395_660, 0.2, {}),
    # The largest batch that the defaults choose, which needs the most memory.
    "a million nodes, sampled": (10**6, 10**7, 0.18, {"max_per_hop": 32, "batch_size": 16_384}),
}


@pytest.mark.parametrize("encoder_only", [False, True])
def test_epoch_on_dblp(measure, encoder_only):
    data = read_tables(real_graph("dblp"))
    model, settings = H2Gormer(data, 4, hops=4, encoder_only=encoder_only), TrainSettings()
    feed = Feed(model, Task.of(data, model.flatten(data)), settings.batch_size)
    trainer = Trainer(model, feed, settings, seed=0)
    case = "epoch on DBLP, " + ("encoder only" if encoder_only else "4 exact hops")
    last = measure(case, "hopgt", trainer.epoch)
    assert last.val_loss < trainer.history[0].val_loss


@pytest.mark.parametrize("size", SIZES)
def test_time_and_peak_memory(benchmark, capsys, size):
    """The benchmark's own time is that of the whole process, with the imports and the graph."""

    def in_fresh_process():
        command = [sys.executable, "-m", "bench.test_training", size]
        return json.loads(subprocess.check_output(command, cwd=ROOT))

    benchmark.group = "training for one epoch, 3 hops"
    report = benchmark.extra_info
    report |= benchmark.pedantic(in_fresh_process, rounds=1)
    with capsys.disabled():
        print(f"\n{size}: {report}")
    assert report["val_accuracy"] > 0.25
    assert report["peak_gb"] < 8


def train_one_epoch(size):
    num_nodes, num_edges, share, settings = SIZES[size]
    data = generate_graph(num_nodes, num_edges, labelled_share=share)
    metrics = train(data, hops=3, epochs=1, device="cpu", **settings).metrics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "train_targets": int(data["author"].train_mask.sum()),
        "seconds_per_epoch": round(metrics["seconds_per_epoch"], 2),
        "peak_gb": round(peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024), 2),
        "val_accuracy": round(metrics["val_accuracy"][0], 3),
    }


if __name__ == "__main__":
    use_huge_pages()
    print(json.dumps(train_one_epoch(sys.argv[1])))
