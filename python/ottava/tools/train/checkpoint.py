"""Saving a run, and resuming it bit for bit."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ottava._torch import archives
from ottava.distributed.checkpoint import folder as folders
from ottava.tools.errors import UsageError
from ottava.tools.train.data import Corpus
from ottava.tools.train.settings import Settings
from ottava.tools.train.trainer import Trainer

FORMAT = "ottava.train"
VERSION = 1


def save(path: Path, trainer: Trainer, corpus: Corpus) -> None:
    """Replace the file in one step, so that a kill or a full disk leaves the old one whole.

    Many ranks write a folder instead, which is as safe.
    """
    trainer.check_sound(corpus.validation)
    state = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(trainer.settings),
        "data": corpus.fingerprint,
        "step": trainer.steps_done,
    }
    if torch.distributed.is_initialized() or path.is_dir():
        folders.save(path, trainer.model, trainer.optimizer, state)
        return
    state |= {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    target = path.resolve()  # so that a link goes on leading to the checkpoint
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            archives.dump(state, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path, settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """Read a checkpoint, and refuse one that is damaged or belongs to another run."""
    state = _load_header(path) if path.is_dir() else _load(path)
    if state["version"] > VERSION:
        raise UsageError(f"{path} was saved by a later release of ottava: upgrade to resume it")
    saved = asdict(Settings()) | state["settings"]
    changes = [
        f"--{name.replace('_', '-')} was {saved[name]}, not {value}"
        for name, value in asdict(settings).items()
        if name != "steps" and value != saved[name]
    ]
    if state["data"] != corpus.fingerprint:
        changes.append("--data held other text")
    if changes:
        raise UsageError(f"{path} is from another run: {'; '.join(changes)}")
    return state


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Put a trainer where the checkpoint's run stopped."""
    if "folder" in state:
        try:
            folders.load(state["folder"], trainer.model, trainer.optimizer)
        except ValueError as error:
            raise UsageError(str(error)) from None
    else:
        trainer.model.load_state_dict(state["model"])
        trainer.optimizer.load_state_dict(state["optimizer"])
    trainer.steps_done = state["step"]


def _load_header(folder: Path) -> dict[str, Any]:
    try:
        header = folders.read_extra(folder)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if header.get("format") != FORMAT:
        raise UsageError(f"{folder} is not a checkpoint of ottava train")
    return header | {"folder": folder}


def _load(path: Path) -> dict[str, Any]:
    refusal = UsageError(f"{path} is damaged, or is not a checkpoint of ottava train")
    if path.exists() and not path.is_file():
        raise refusal
    with path.open("rb") as file:
        try:
            archives.verify(file)
            state = torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception:  # pickle and zipfile raise many kinds
            raise refusal from None
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise refusal
    return state
