"""Each model's epoch and peak memory as graphs grow, in a fresh process as `hopgt train` runs."""

import json
import sys
import time
from dataclasses import dataclass
from statistics import median

from bench import cases
from bench.cases import sweep
from bench.test_models import trainer_for
from hopgt.cli import use_huge_pages
from hopgt.data import generate_graph
from hopgt.train import train


@dataclass(frozen=True, kw_only=True)
class Case(cases.Case):
    avx2: bool = False
    slow: bool = True
    model: str = "h2gormer"
    size: tuple[int, int] = 26_128, 239_566  # Nodes and edges.
    labelled_share: float = 0.2
    settings: tuple[tuple[str, object], ...] = ()


TENFOLD = 261_280, 2_395_660
CASES = {
    "H²Gormer, DBLP's size": Case(),
    "H²Gormer, 10 × DBLP": Case(size=TENFOLD),
    # The largest batch that the defaults choose, which needs the most memory.
    "H²Gormer, a million nodes, sampled": Case(
        size=(10**6, 10**7),
        labelled_share=0.18,
        settings=(("max_per_hop", 32), ("batch_size", 16_384)),
    ),
    "KA-GMN, DBLP's size": Case(model="kagmn"),
    "KA-GMN, 10 × DBLP": Case(model="kagmn", size=TENFOLD),
}


@sweep("whole processes that train", CASES)
def test_scaling(entry, measure, record, capsys):
    report = json.loads(measure([sys.executable, "-m", "bench.test_scaling", entry.name]))
    with capsys.disabled():
        print(f"\n{entry.name}: {report}")
    assert report["learned"]
    assert record.get("peak_bytes", 0) < 8e9


def h2gormer_for_an_epoch(data, settings):
    metrics = train(data, preset="paper", hops=3, epochs=1, device="cpu", **settings).metrics
    return {
        "train_targets": int(data["author"].train_mask.sum()),
        "seconds_per_epoch": round(metrics["seconds_per_epoch"], 2),
        "learned": metrics["val_accuracy"][0] > 0.25,
    }


def kagmn_for_four_epochs(data, settings):
    start = time.perf_counter()
    trainer = trainer_for(data, "kagmn", **settings)
    searches = time.perf_counter() - start
    first, *others = (trainer.epoch() for _ in range(4))
    return {
        "search_seconds": round(searches, 2),
        "seconds_per_epoch": round(median(epoch.seconds for epoch in others), 3),
        "learned": others[-1].val_loss < first.val_loss,
    }


if __name__ == "__main__":
    use_huge_pages()
    case = CASES[sys.argv[1]]
    run = h2gormer_for_an_epoch if case.model == "h2gormer" else kagmn_for_four_epochs
    data = generate_graph(*case.size, labelled_share=case.labelled_share)
    print(json.dumps(run(data, dict(case.settings))))
