"""The training loop, with its progress bar."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tqdm import tqdm

from ottava.tools.train.data import Corpus
from ottava.tools.train.log import Record
from ottava.tools.train.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """What a call of `train` measured."""

    losses: list[float]
    validation_loss: float
    tokens_per_second: float


def train(
    trainer: Trainer,
    corpus: Corpus,
    last_step: int,
    label: str,
    after_step: Callable[[Record], object] = lambda record: None,
) -> Result:
    """Train up to `last_step`. The last record has the validation loss."""
    if trainer.steps_done == last_step:
        return Result([], trainer.evaluate(corpus.validation), 0.0)
    settings = trainer.settings
    windows = settings.batch * settings.accumulate
    losses: list[float] = []
    seconds = 0.0
    with tqdm(
        desc=label,
        initial=trainer.steps_done,
        total=last_step,
        mininterval=0.5,
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]",
    ) as bar:
        while trainer.steps_done < last_step:
            start = time.perf_counter()
            losses.append(trainer.step(corpus.batch(trainer.steps_done, windows)))
            # The first step loads kernels, and would count against whichever run goes first.
            seconds = (seconds if len(losses) > 2 else 0.0) + time.perf_counter() - start
            speed = max(len(losses) - 1, 1) * windows * settings.context / seconds
            record = {"step": trainer.steps_done, "loss": losses[-1]}
            if trainer.steps_done == last_step:
                record["validation_loss"] = trainer.evaluate(corpus.validation)
            after_step(record)
            recent = losses[-20:]
            status = f"loss {sum(recent) / len(recent):.3f}, {speed:,.0f} tokens/s"
            bar.set_postfix_str(status, refresh=False)
            bar.update()
    return Result(losses, record["validation_loss"], speed)
