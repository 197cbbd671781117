"""Turns the tests' records into a row for each case, and writes JSON, a table and a plot."""

import json
from collections import defaultdict
from importlib.util import find_spec

import torch
from pytest_benchmark.plugin import get_cpu_info

from bench.cases import OURS
from bench.floor import ceilings
from hopgt import _native

_FIGURES = ("seconds", "iqr", "rounds", "peak_bytes")


def rows_of(records):
    """A contender that failed, or gave a wrong result, is named and not timed."""
    cases = defaultdict(dict)
    for record in records:
        cases[record["subject"], record["case"]][record["contender"]] = record
    rows = []
    for contenders in cases.values():
        passed = {name: x for name, x in contenders.items() if x["outcome"] == "passed"}
        timed = {name: record for name, record in passed.items() if "seconds" in record}
        if OURS not in timed:
            continue
        peers = [name for name in timed if name != OURS]
        peer = min(peers, key=lambda name: timed[name]["seconds"], default=None)
        ours = timed[OURS]
        shared = ("subject", "case", "device", "headline", "floor_seconds", "floor_resource")
        row = {key: ours.get(key) for key in shared}
        row["fastest_peer"] = peer
        row["speed_up"] = peer and timed[peer]["seconds"] / ours["seconds"]
        row["missing_peers"] = sorted(n for n, x in contenders.items() if x["outcome"] == "skipped")
        row["failed_peers"] = sorted(contenders.keys() - passed.keys() - {*row["missing_peers"]})
        row["contenders"] = {
            name: {key: record[key] for key in _FIGURES} for name, record in timed.items()
        }
        rows.append(row)
    return rows


def write(rows, folder):
    """Returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    machine = _machine({row["device"] for row in rows})
    text = "\n".join([_describe(machine), "", tables(rows)])
    (folder / "results.json").write_text(json.dumps({"machine": machine, "cases": rows}, indent=1))
    (folder / "results.md").write_text(text, encoding="utf-8")
    if find_spec("matplotlib") and any(row["speed_up"] for row in rows):
        from bench.plot import plot

        plot(rows, folder / "speedup.png")
    return text


def tables(rows):
    """Markdown: a heading and a table for each subject, without its empty columns."""
    parts = []
    for subject in dict.fromkeys(row["subject"] for row in rows):
        lines = [_cells(row) for row in rows if row["subject"] == subject]
        columns = [name for name in lines[0] if any(line[name] for line in lines)]
        table = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
        parts += [f"### {subject}", "", *(f"| {' | '.join(cells)} |" for cells in table), ""]
    return "\n".join(parts)


def _cells(row):
    ours, peer = (row["contenders"].get(name) for name in (OURS, row["fastest_peer"]))
    floor = row["floor_seconds"]
    return {
        "case": f"**{row['case']}**" if row["headline"] else row["case"],
        "hopgt (ms)": _number(1e3 * ours["seconds"]),
        "fastest peer": row["fastest_peer"] or "",
        "peer (ms)": _number(1e3 * peer["seconds"]) if peer else "",
        "speed-up": ratio(row["speed_up"]) if peer else "",
        "hopgt (MB)": f"{ours['peak_bytes'] / 1e6:,.0f}",
        "peer (MB)": f"{peer['peak_bytes'] / 1e6:,.0f}" if peer else "",
        "floor": f"{ratio(ours['seconds'] / floor)} {row['floor_resource']}" if floor else "",
        "not installed": ", ".join(row["missing_peers"]),
        "failed": ", ".join(row["failed_peers"]),
    }


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value):
    return f"{value:,.0f}x" if value >= 10 else f"{value:.1f}x"


def _machine(devices):
    threads = torch.get_num_threads()
    cpu = f"{get_cpu_info().get('brand_raw')}, {_native.cpu.__name__}, {threads} threads"
    names = {device: cpu if device == "cpu" else torch.cuda.get_device_name() for device in devices}
    rates = {name: ceilings(device, threads)._asdict() for device, name in sorted(names.items())}
    return {"torch": torch.__version__, "per_second": rates}


def _describe(machine):
    return "\n".join(
        f"{name}, torch {machine['torch']}: {rate['nbytes'] / 1e9:,.0f} GB/s in a copy, "
        f"{rate['flops'] / 1e9:,.0f} GFLOP/s in float32, "
        f"{rate['tensor_flops'] / 1e9:,.0f} GOP/s in narrow products."
        for name, rate in machine["per_second"].items()
    )
