"""Train a small byte-level language model in FP8, or fine-tune a Hugging Face one."""

import gc
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from ottava.recipe import RECIPES
from ottava.tools import values
from ottava.tools.cli.flags import add_arguments
from ottava.tools.errors import UsageError
from ottava.tools.train import checkpoint, parallel, pretrained
from ottava.tools.train.data import Corpus
from ottava.tools.train.interruption import Interrupted, Interruption
from ottava.tools.train.log import Record, open_log
from ottava.tools.train.loop import Result, train
from ottava.tools.train.outcome import Outcome, examine
from ottava.tools.train.outputs import check_outputs, check_room, model_output, unused_page
from ottava.tools.train.settings import (
    BYTE_MODEL_SHAPE,
    DTYPES,
    NO_RECIPE,
    Settings,
    check_fits,
    fastest_dtype,
)
from ottava.tools.train.trainer import Trainer

NUMBERS = {
    "steps": (values.count, "optimizer steps"),
    "batch": (values.count, "sequences in a micro-batch"),
    "accumulate": (values.count, "micro-batches in a step"),
    "context": (values.count, "tokens in a sequence"),
    "lr": (values.rate, "the peak learning rate"),
    "seed": (values.seed, "decides the first weights and the order of the data"),
    "width": (values.count, "the model's channels"),
    "layers": (values.count, "the model's blocks"),
    "heads": (values.count, "the model's attention heads"),
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="UTF-8 text, JSON Lines with a text field, or folders of them "
        "(default: Python's standard library)",
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train a high-precision twin on the same batches, and write a page on both",
    )
    parser.add_argument(
        "--page", type=Path, metavar="FILE", help="that page (default: a new compare-N.html here)"
    )
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="fine-tune this Hugging Face causal language model on --data",
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FOLDER",
        help="where --model is saved afterwards (default: NAME-tuned)",
    )
    values.add_device(parser)
    add_arguments(parser, recipes=(*RECIPES, NO_RECIPE))

    group = parser.add_argument_group("model and schedule")
    group.add_argument(
        "--dtype",
        choices=DTYPES,
        help="mixed is fp32 weights under bf16 autocast "
        "(default: mixed where the device has bf16 instructions, else float32)",
    )
    for name, (parse, meaning) in NUMBERS.items():
        default = str(getattr(Settings, name))
        if name in pretrained.DEFAULTS:
            default += f", or {pretrained.DEFAULTS[name]} with --model"
        group.add_argument(
            f"--{name}", type=parse, metavar="N", help=f"{meaning} (default: {default})"
        )

    group = parser.add_argument_group("log and checkpoints")
    # torchrun takes --log for a shortened flag of its own, hence the second name.
    group.add_argument(
        "--log", "--log-file", type=Path, metavar="FILE", help="write each step as JSON Lines"
    )
    group.add_argument(
        "--save", type=Path, metavar="FILE", help="write a checkpoint at the end, or on Ctrl-C"
    )
    group.add_argument("--save-every", type=values.count, metavar="N", help="and every N steps")
    group.add_argument("--resume", type=Path, metavar="FILE", help="go on from a checkpoint")
    group.add_argument(
        "--stop-at", type=values.count, metavar="N", help="stop after step N of the schedule"
    )
    parallel.add_flags(parser)


def run(arguments: Namespace) -> int:
    with parallel.joined(arguments):
        try:
            return run_here(arguments)
        except Interrupted as interrupted:
            print(f"saved the last step: go on with --resume {arguments.save}", file=sys.stderr)
            return 128 + interrupted.number


def run_here(arguments: Namespace) -> int:
    arguments.dtype = arguments.dtype or fastest_dtype(arguments.device)
    settings = choose_settings(arguments)
    last_step = arguments.stop_at or settings.steps
    if last_step > settings.steps:
        raise UsageError(f"--stop-at {last_step} is past --steps {settings.steps}")
    check_fits(settings, arguments.device)
    if arguments.compare and not find_spec("matplotlib"):
        raise UsageError("--compare draws its page with matplotlib: pip install 'ottava[plot]'")
    output = model_output(arguments, is_finished=last_step == settings.steps)
    source = (
        None if settings.model is None else pretrained.Pretrained(settings.model, settings.context)
    )
    read_corpus = source.corpus if source else Corpus.of_bytes
    make_trainer = pretrained.FineTuner if source else parallel.trainers(settings, arguments)
    corpus = read_corpus(arguments.data, settings.context, settings.seed)
    parallel.check_same_text(corpus)
    state = checkpoint.read(arguments.resume, settings, corpus) if arguments.resume else None
    steps_done = state["step"] if state else 0
    # A finished run may still have its model to write, as after a full disk.
    if steps_done > last_step or (steps_done == last_step and (arguments.compare or not output)):
        raise UsageError(f"{arguments.resume} is already at step {steps_done}: raise --steps")
    check_outputs(arguments)
    if settings.model is not None:
        print_plain_loss("before training", settings.model, settings, arguments, corpus)

    with open_log(arguments.log, steps_done) as log:
        # The twin goes first, so that each record can hold both losses.
        twin = None
        if arguments.compare:
            twin = train_twin(make_trainer(settings.twin(), arguments.device), corpus, last_step)
        trainer = make_trainer(settings, arguments.device)
        if state:
            checkpoint.restore(trainer, state)
            del state
        if output:
            check_room(output, sum(p.numel() * p.itemsize for p in trainer.model.parameters()))
        twin_result = twin.result if twin else None
        result = train_and_save(arguments, trainer, corpus, last_step, log, twin_result)
    print_results(trainer, corpus, result, twin_result)
    if source and output:
        trainer.check_sound(corpus.validation)
        source.save(trainer.model, output)
        print(f"saved the model in {output}")
    if twin:
        write_page(arguments, trainer, corpus, examine(trainer, corpus, result), twin)
    if output:
        del trainer
        gc.collect()  # so that the two models never share the device
        print_plain_loss("as saved", str(output), settings, arguments, corpus)
    return 0


def train_and_save(
    arguments: Namespace,
    trainer: Trainer,
    corpus: Corpus,
    last_step: int,
    log: Callable[[Record], object],
    twin: Result | None,
) -> Result:
    def after_step(record: Record) -> None:
        step, every = trainer.steps_done, arguments.save_every
        log(record | twin_record(twin, step) if twin else record)
        if interruption:
            signal = interruption.received()
            if signal or step == last_step or (every and step % every == 0):
                checkpoint.save(arguments.save, trainer, corpus)
            if signal:
                raise Interrupted(signal)

    with Interruption(trainer.device) if arguments.save else nullcontext() as interruption:
        return train(trainer, corpus, last_step, trainer.settings.recipe, after_step)


def print_plain_loss(
    label: str, model: str, settings: Settings, arguments: Namespace, corpus: Corpus
) -> None:
    loss = pretrained.plain_loss(model, settings, arguments.device, corpus)
    print(f"{label:<15} validation loss {loss:.4f}", flush=True)


def train_twin(trainer: Trainer, corpus: Corpus, last_step: int) -> Outcome:
    return examine(trainer, corpus, train(trainer, corpus, last_step, "twin"))


def write_page(
    arguments: Namespace, trainer: Trainer, corpus: Corpus, ours: Outcome, twin: Outcome
) -> None:
    from ottava.tools.train.page import render  # matplotlib is an extra

    about = describe(trainer, corpus)
    page = render(trainer.settings, arguments.data, trainer.device, about, ours, twin)
    path = arguments.page or unused_page()
    path.write_text(page, encoding="utf-8", errors="backslashreplace")
    print(f"Curves, memory and each layer's errors: {path}")


def choose_settings(arguments: Namespace) -> Settings:
    given = {f.name: getattr(arguments, f.name) for f in fields(Settings)}
    given = {name: value for name, value in given.items() if value is not None}
    if arguments.model is None:
        return Settings(**given)
    for name in BYTE_MODEL_SHAPE:
        if name in given:
            raise UsageError(f"--{name} shapes the byte-level model, so it cannot go with --model")
    if not arguments.data:
        raise UsageError("--model needs --data, the text to tune it on")
    return Settings(**pretrained.DEFAULTS | given)


def twin_record(twin: Result, step: int) -> Record:
    record = {"twin_loss": twin.losses[step - 1]}
    if step == len(twin.losses):
        record["twin_validation_loss"] = twin.validation_loss
    return record


def describe(trainer: Trainer, corpus: Corpus) -> str:
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    return (
        f"{parameters:,} parameters, {corpus.size:,} tokens of text, "
        f"{trainer.steps_done:,} steps on {trainer.device} ({trainer.settings.dtype})"
    )


def print_results(trainer: Trainer, corpus: Corpus, result: Result, twin: Result | None) -> None:
    print(describe(trainer, corpus))
    for name, outcome in ((trainer.settings.recipe, result), ("twin", twin)):
        if outcome:
            print(
                f"{name:<15} validation loss {outcome.validation_loss:.4f}"
                f"{outcome.tokens_per_second:>12,.0f} tokens/s"
            )
    if twin and twin.validation_loss:
        print(f"{'difference':<15} {result.validation_loss / twin.validation_loss - 1:+.2%}")
