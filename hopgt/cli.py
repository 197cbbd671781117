"""The `hopgt` command. A subcommand is a function that adds its options, and one that runs it."""

import argparse
import atexit
import gc
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import torch

import hopgt
from hopgt import selfcheck
from hopgt.models import MODELS
from hopgt.settings import Names

_NO_MEMORY = re.compile("can't allocate memory|not enough memory|bad_alloc")
INPUT_ERRORS = (ValueError, OSError, FloatingPointError, ModuleNotFoundError)


def main(argv: Sequence[str] | None = None) -> int:
    owns_process, argv = argv is None, list(sys.argv[1:] if argv is None else argv)
    use_huge_pages()
    try:
        with _messages_shown():
            if owns_process and argv[:1] in (["train"], ["predict"], ["inspect"]):
                _import_training()
                _keep_to_cpu_quota()
            options = vars(_parser(argv).parse_args(argv))
            return options.pop("command")(**options) or 0
    except INPUT_ERRORS as error:
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch has no class of its own for this.
        is_torchs = isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))
        if isinstance(error, RuntimeError) and not is_torchs:
            raise
        cause = "out of memory" if is_torchs or not str(error) else str(error)
        return _fail(f"{cause}. Use a lower --width, or with --hops use --max-per-hop (32, say)")
    except KeyboardInterrupt:
        _say("interrupted")
        return 130


@contextmanager
def _messages_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("hopgt"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("hopgt: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if _is_first_rank() else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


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


def _keep_to_cpu_quota() -> None:
    """torch and Arrow count the machine's cores, though a container may use only a few."""
    import joblib
    import pyarrow

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), joblib.cpu_count()))
        pyarrow.set_cpu_count(joblib.cpu_count())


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
    _graph_options(add(_inspect))
    add(_check)
    return parser


def _graph_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="a table folder or a dataset; default: generated")
    add(
        "--task",
        choices=("classification", "multilabel", "regression"),
        help="default: by the labels",
    )
    add("--target", metavar="TYPE", help="the node type to predict, if several have labels")
    add("--directed", action="store_true", help="do not add each relation's reverse")


def _train_options(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    from hopgt.train.recipe import AUTO, recipes

    first_pass = _Parser(add_help=False)
    for each in (first_pass, parser):
        meaning = f"default: {AUTO}; with --help, lists that model's options"
        each.add_argument("--model", choices=[AUTO, *MODELS], help=meaning)
    model = first_pass.parse_known_args(argv)[0].model
    _graph_options(parser)
    add = parser.add_argument
    add("--preset", metavar="NAME", help="paper, or a benchmark graph; by default of h2gormer")
    add("--out", metavar="RUN", help="save the run and its plots in this folder, or resume it")
    add("--no-plots", action="store_false", dest="plots", help="save no plots")
    add("--overwrite", action="store_true", help="replace the run that is there")
    _shared_options(parser)
    added = _add_settings(parser, "settings", recipes(model or AUTO, {}), set())
    if model is None:
        _add_settings(parser, "settings that choose h2gormer", recipes("h2gormer", {}), added)


def _train(data: str | None, as_json: bool, **options: Any) -> None:
    """Train a model of the nodes' labels, and report its test scores."""
    from hopgt.train import report, train

    if data is None:
        _say("no DATA given: training on a generated graph")
    run = train(data, progress=True, **options)
    if not _is_first_rank():
        return
    _say(report.describe_blend(run))
    if options["out"] is not None:
        _say(f"saved seed {run.metrics['saved_seed']} in {options['out']}")
    print(json.dumps(run.metrics) if as_json else "\n".join(report.summary(run.metrics)))


def _inspect(data: str | None, task: str | None, target: str | None, directed: bool) -> None:
    """Show what is read of a graph: its types, relations, columns, task and split."""
    from hopgt.data import load_graph
    from hopgt.train.inspection import inspect

    for line in inspect(load_graph(data, directed=directed), target, task):
        print(line)


def _predict_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder of `hopgt train --out`")
    add("data", nargs="?", metavar="DATA", help="a table folder or a dataset; default: generated")
    add(
        "--out",
        required=True,
        metavar="FILE",
        help="id, label, probabilities, split (.csv, .parquet)",
    )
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
    from hopgt.train import Run, predict, report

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
        print(json.dumps(metrics) if as_json else "\n".join(report.summary(metrics)))


def _check_outputs(files: list[Path], run: Path, data: str | None) -> None:
    """Before any work is done. An input may be a link to a file anywhere."""
    from hopgt.data.layout import input_files

    if len({file.resolve() for file in files}) < len(files) or any(
        file.exists() and not file.is_file() for file in files
    ):
        raise ValueError("--out and --embeddings must each name a regular file of its own")
    inputs = input_files(Path(data)) if data else []
    folders = [path.resolve() for path in inputs if path.is_dir()]
    inputs += [*run.glob("*.json"), *run.glob("*.safetensors")]
    for file in files:
        if (
            any(map(file.resolve().is_relative_to, folders))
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
    parser: argparse.ArgumentParser, title: str, networks: list[Any], skipped: set[str]
) -> set[str]:
    """An option for each setting of the recipes `networks`. Gives their names."""
    group = parser.add_argument_group(title)
    entries: dict[str, Any] = {}
    for recipe in networks:
        entries |= {
            f.name: f
            for kind in (recipe.training, MODELS[recipe.name].settings_type)
            for f in fields(kind)
        }
    for entry in (entry for name, entry in entries.items() if name not in skipped):
        kind: dict[str, Any] = {"type": int, "metavar": "N"}
        if entry.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif entry.type is float:
            kind = {"type": float, "metavar": "X"}
        elif entry.type == Names:
            kind = {"type": _names, "metavar": "A,B"}
        elif get_origin(entry.type) is Literal:
            kind = {"choices": get_args(entry.type)}
        defaults = {r.name: r.flat()[entry.name] for r in networks if entry.name in r.flat()}
        default = ", ".join(f"{value} in {name}" for name, value in defaults.items())
        if len(values := {*defaults.values()}) == 1:
            default = str(values.pop())
        meaning = f"{entry.metadata['meaning']} (default: {default})"
        option = "--" + entry.name.replace("_", "-")
        group.add_argument(option, default=argparse.SUPPRESS, help=meaning, **kind)
    return {*entries}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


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
    for line in message.splitlines() or [""]:
        print("hopgt: error:", " ".join(line.split()), file=sys.stderr)
    return 2
