"""The `hopgt` command. A subcommand is a function that adds its options, and one that runs it."""

import argparse
import atexit
import gc
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal, NoReturn, get_args, get_origin

import torch

import hopgt
from hopgt import selfcheck
from hopgt.models import MODELS
from hopgt.settings import Names, Settings

DEFAULT_MODEL = "h2gormer"
INPUT_ERRORS = (ValueError, OSError, FloatingPointError, ModuleNotFoundError)


def main(argv: Sequence[str] | None = None) -> int:
    owns_process, argv = argv is None, list(sys.argv[1:] if argv is None else argv)
    use_huge_pages()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            if owns_process and argv[:1] in (["train"], ["predict"]):
                _import_training()
            options = vars(_parser(argv).parse_args(argv))
            return options.pop("command")(**options) or 0
    except INPUT_ERRORS as error:
        return _fail(str(error))
    except (MemoryError, torch.OutOfMemoryError) as error:
        cause = str(error).split(". ")[0] or "out of memory"
        return _fail(f"{cause}. Use --max-per-hop (32, say), fewer --hops or a lower --batch-size")
    except KeyboardInterrupt:
        _say("interrupted")
        return 130


def use_huge_pages() -> None:
    """Spares large tensors most of their page faults. torch reads this at its first allocation."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _import_training() -> None:
    """The garbage collector would spend a quarter of the start-up on objects that all stay."""
    gc.disable()
    import_module("hopgt.train")
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Or Triton reports leaks at exit.


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="hopgt", description="Learning on heterogeneous graphs.")
    parser.add_argument("--version", action="version", version=f"hopgt {hopgt.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Any) -> argparse.ArgumentParser:
        name, summary = command.__name__.lstrip("_"), command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=command)
        return subparser

    train = add(_train)
    if argv[:1] == ["train"]:  # Its options need the extra [train], and depend on --model.
        _train_options(train, argv)
    _predict_options(add(_predict))
    add(_check)
    return parser


def _train_options(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    from hopgt.train import TrainSettings
    from hopgt.train.defaults import ruled_settings

    first_pass = _Parser(add_help=False)
    for each in (first_pass, parser):
        meaning = f"default: {DEFAULT_MODEL}; with --help, lists that model's options"
        each.add_argument("--model", choices=MODELS, default=DEFAULT_MODEL, help=meaning)
    model = first_pass.parse_known_args(argv)[0].model
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="a table folder or a dataset; default: generated")
    add("--preset", metavar="NAME", help="paper, or the settings searched for a benchmark graph")
    add("--out", metavar="RUN", help="save the run and its plots in this folder, or resume it")
    add("--no-plots", action="store_false", dest="plots", help="save no plots")
    add("--overwrite", action="store_true", help="replace the run that is there")
    add("--target", metavar="TYPE", help="the node type to classify, if several have labels")
    add("--directed", action="store_true", help="do not add each relation's reverse")
    _shared_options(parser)
    by_graph = ruled_settings(MODELS[model])
    _add_settings(parser, "training", TrainSettings(**MODELS[model].training_defaults), by_graph)
    _add_settings(parser, model, MODELS[model].settings_type(), by_graph)


def _train(data: str | None, as_json: bool, **options: Any) -> None:
    """Train a node classifier, and report its test scores."""
    from hopgt.train import train

    if data is None:
        _say("no DATA given: training on a generated graph")
    metrics = train(data, progress=True, **options).metrics
    if not _is_first_rank():
        return
    if options["out"] is not None:
        _say(f"saved seed {metrics['saved_seed']} in {options['out']}")
    print(json.dumps(metrics) if as_json else _summary(metrics))


def _predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of `hopgt train --out`")
    add("data", nargs="?", metavar="DATA", help="a table folder or a dataset; default: generated")
    add("--out", required=True, metavar="FILE", help="id, label, probabilities (.csv, .parquet)")
    add("--embeddings", metavar="FILE", help="also write each node's embedding")
    add("--batch-size", type=int, metavar="N", help="default: as in training")
    _shared_options(parser)


def _predict(
    run: str,
    data: str | None,
    out: str,
    embeddings: str | None,
    batch_size: int | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Label the nodes of a graph with a saved run."""
    from hopgt.train import Run, predict

    _check_outputs([Path(name) for name in (out, embeddings) if name is not None], Path(run), data)
    loaded = Run.load(run, device)
    if data is None:
        _say("no DATA given: predicting on the generated graph")
    prediction = predict(loaded, data, batch_size=batch_size, progress=True)
    prediction.write(out)
    if embeddings is not None:
        prediction.write_embeddings(embeddings)
    _say(f"wrote {len(prediction.ids):,} predictions to {out}")
    metrics = {f"test_{name}": [value] for name, value in prediction.test_metrics.items()}
    if as_json or metrics:
        print(json.dumps(metrics) if as_json else _summary(metrics))


def _check_outputs(files: list[Path], run: Path, data: str | None) -> None:
    """Before any work is done. An input may be a link to a file anywhere."""
    if len({file.resolve() for file in files}) < len(files) or any(
        file.exists() and not file.is_file() for file in files
    ):
        raise ValueError("--out and --embeddings must each name a regular file of its own")
    folders = [Path(data, part).resolve() for part in ("nodes", "edges")] if data else []
    inputs = [table for folder in folders for table in folder.glob("*")]
    inputs += [*run.glob("*.json"), *run.glob("*.safetensors")]
    for file in files:
        if (
            file.resolve().parent in folders
            or (file.resolve().parent == run.resolve() and file.suffix in (".json", ".safetensors"))
            or (file.exists() and any(x.exists() and x.samefile(file) for x in inputs))
        ):
            raise ValueError(f"{file}: would be among the inputs; write it elsewhere")


def _check() -> int:
    """Run each back end of this machine against the reference."""
    return 0 if selfcheck.check() else 1


def _shared_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: cuda if the kernels run there, or else cpu")
    parser.add_argument("--json", action="store_true", dest="as_json", help="print one JSON object")


def _add_settings(
    parser: argparse.ArgumentParser, title: str, defaults: Settings, by_graph: Names
) -> None:
    group = parser.add_argument_group(title)
    for entry in fields(defaults):
        kind: dict[str, Any] = {"type": int, "metavar": "N"}
        if entry.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif entry.type is float:
            kind = {"type": float, "metavar": "X"}
        elif entry.type == Names:
            kind = {"type": _names, "metavar": "A,B"}
        elif get_origin(entry.type) is Literal:
            kind = {"choices": get_args(entry.type)}
        default = getattr(defaults, entry.name)
        if entry.name in by_graph:
            default = f"by the graph; {'none' if default == () else default} in --preset paper"
        meaning = f"{entry.metadata['meaning']} (default: {default})"
        option = "--" + entry.name.replace("_", "-")
        group.add_argument(option, default=argparse.SUPPRESS, help=meaning, **kind)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _summary(metrics: dict[str, Any]) -> str:
    lines = []
    for name, values in metrics.items():
        if name.startswith(("test_", "val_accuracy")) and values:
            spread = f" ± {100 * stdev(values):.2f}" if len(values) > 1 else ""
            lines.append(f"{name.replace('_', ' '):18}{100 * mean(values):.2f}{spread} %")
    if "seconds_per_epoch" in metrics:
        lines.append(f"{'seconds per epoch':18}{metrics['seconds_per_epoch']:.3f}")
    return "\n".join(lines)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see --help)")


def _is_first_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


def _say(message: str) -> None:
    if _is_first_rank():
        print(f"hopgt: {message}", file=sys.stderr)


def _fail(message: str) -> int:
    """Any rank reports its error: the others may not have it."""
    print("hopgt: error:", " ".join(message.split()), file=sys.stderr)
    return 2
