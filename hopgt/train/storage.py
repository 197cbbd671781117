"""The files of a run. Each is replaced atomically, and none holds code."""

import fcntl
import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

FORMAT_VERSION = 4
DESCRIPTION, IDS, WEIGHTS = "run.json", "ids.json", "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
CURVES, CONFUSION, ERRORS, MAP = PLOTS = (
    "curves.png",
    "confusion.png",
    "errors.png",
    "embeddings.png",
)
CHECKPOINT_TIME_SHARE = 0.03

TensorGroups = dict[str, dict[str, Tensor]]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path, which becomes `path` if the block succeeds.

    The new file has the owner and the permissions of the old one, and a link keeps pointing to it.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: is not a regular file")
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    old = path.stat() if path.exists() else None
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if old else 0o666, exist_ok=False)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        if old:
            _copy_access(old, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.chown(path, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    except OSError:  # Our own group must not get the rights of the old one.
        mode &= ~stat.S_IRWXG
    path.chmod(mode)


def replace_run(folder: Path, files: dict[str, bytes]) -> None:
    """Writes all files before it replaces any, so a failed write leaves the old run whole."""
    with ExitStack() as stack:
        # The old description goes first and the new one comes last, so a mix of runs never loads.
        for name in sorted(files, key=lambda name: name != DESCRIPTION):
            with stack.enter_context(replacing(folder / name)).open("wb") as file:
                file.write(files[name])
                file.flush()
                os.fsync(file.fileno())
        (folder / DESCRIPTION).resolve().unlink(missing_ok=True)
    for name in PLOTS:
        (folder / name).unlink(missing_ok=True)


def json_bytes(content: dict[str, Any], indent: int | None = None) -> bytes:
    return f"{json.dumps({'format_version': FORMAT_VERSION, **content}, indent=indent)}\n".encode()


def digest(content: bytes | dict[str, Any]) -> str:
    """A description's does not depend on how its file is laid out."""
    if isinstance(content, dict):
        content = json.dumps(_as_read_back(content), sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    return _parse(path, path.read_bytes())


def tensor_bytes(tensors: dict[str, Tensor], notes: dict[str, Any]) -> bytes:
    # Copies, since safetensors refuses tensors that share memory.
    tensors = {name: value.to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    return save(tensors, {"hopgt": json.dumps({"format_version": FORMAT_VERSION, **notes})})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            notes = _parse(path, (file.metadata() or {}).get("hopgt", "{}"))
            return {name: file.get_tensor(name) for name in file.keys()}, notes  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path}: is damaged: {error}") from None


def _parse(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path}: is damaged: {error}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if version not in range(1, FORMAT_VERSION + 1):
        known = f"this hopgt reads 1 to {FORMAT_VERSION}"
        raise ValueError(f"{path}: has format version {version}; {known}")
    return content


def refuse_finished(folder: Path) -> None:
    if (folder / DESCRIPTION).exists():
        raise FileExistsError(f"{folder}: holds a run; choose another folder, or pass --overwrite")


@contextmanager
def claimed(folder: Path, overwrite: bool) -> Iterator[None]:
    """Creates the folder, and keeps other trainings out of it until the block or process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"{folder}: another training is writing there") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        if not overwrite:
            refuse_finished(folder)
            for name in PLOTS if (folder / CHECKPOINT).exists() else (WEIGHTS, IDS, *PLOTS):
                if (folder / name).exists():
                    raise FileExistsError(f"{folder / name}: exists; move it, or pass --overwrite")
        yield
    finally:
        os.close(handle)


def _as_read_back(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))


class Saved(NamedTuple):
    tensors: TensorGroups
    notes: dict[str, Any]


def read_checkpoint(folder: Path) -> Saved:
    tensors, notes = read_tensors(folder / CHECKPOINT)
    groups: TensorGroups = {}
    for key, tensor in tensors.items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = tensor
    return Saved(groups, notes)


class Checkpoint:
    """The state of an unfinished training. `identity` says which training that is."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.path, self.next_time = folder / CHECKPOINT, 0.0
        self.identity = _as_read_back(identity)

    def resume(self, saved: Saved | None, overwrite: bool) -> Saved | None:
        """`saved`, if it is of this training."""
        began = _as_read_back(saved.notes["identity"]) if saved else {}
        for name, value in self.identity.items() if saved else ():
            if began.get(name) != value:
                if overwrite:
                    return None
                cause = "other data" if name == "data" else f"{name} {began.get(name)}, not {value}"
                raise FileExistsError(
                    f"{self.path.parent}: holds an unfinished run with {cause}; "
                    "pass --overwrite to start again"
                )
        self.identity |= began
        return saved

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next_time

    def write(self, groups: TensorGroups, notes: dict[str, Any]) -> None:
        start = time.monotonic()
        tensors = {f"{group}/{name}": t for group in groups for name, t in groups[group].items()}
        with replacing(self.path) as partial:
            partial.write_bytes(tensor_bytes(tensors, {"identity": self.identity, **notes}))
        self.next_time = start + (time.monotonic() - start) / CHECKPOINT_TIME_SHARE
