"""Fine-tuning a Hugging Face causal language model."""

import array
import shutil
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ottava
from ottava.nn.layer import STATE_KEY
from ottava.tools.errors import UsageError
from ottava.tools.train.data import Corpus
from ottava.tools.train.settings import NO_RECIPE, Settings
from ottava.tools.train.text import Documents
from ottava.tools.train.tokens import Tokenizer
from ottava.tools.train.trainer import Trainer

# The byte model's learning rate would wipe out what a pretrained model knows.
DEFAULTS: dict[str, Any] = {"steps": 200, "lr": 2e-5, "batch": 4, "context": 256}
VALIDATION_TOKENS = 2**13
TEXT_COST = 5  # bytes of memory for a byte of text, were each byte a token of its own


@contextmanager
def _loading(name: str, part: str) -> Iterator[Any]:
    """Yield transformers, and turn its refusals into one line."""
    try:
        import transformers
    except ImportError:
        raise UsageError("--model needs transformers: pip install transformers") from None
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise UsageError(f"--model {name} is not a folder")
    try:
        yield transformers
    except Exception as error:  # each file's parser has errors of its own
        raise UsageError(
            f"cannot load the {part} of --model {name}: {_in_one_line(error)}"
        ) from None


def _in_one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300, placeholder=" ...")


def _load_whole(name: str, **options: Any) -> Any:
    """Refuse a model that transformers would fill up with random weights."""
    with _loading(name, "weights") as transformers:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    if missing := report["missing_keys"]:
        raise UsageError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}")
    if misfits := report["mismatched_keys"]:
        key, stored, expected = min(misfits)
        raise UsageError(
            f"{name} holds {key} as {tuple(stored)}, but its config.json says {tuple(expected)}"
        )
    return model


class Pretrained:
    """A model's configuration and tokenizer, checked before its weights are read."""

    def __init__(self, name: str, context: int) -> None:
        with _loading(name, "configuration") as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        sees_ahead = is_masked and not getattr(config, "is_decoder", False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if sees_ahead or not is_causal or getattr(config, "is_encoder_decoder", False):
            raise UsageError(f"--model needs a causal language model, not {config.model_type}")
        self.config = config.get_text_config()
        positions = getattr(self.config, "max_position_embeddings", None) or context
        if context > positions > 0:
            raise UsageError(f"--context {context} is more than {name}'s {positions} positions")
        with _loading(name, "tokenizer") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(f"{name} has no tokenizer: save one beside the model")
        self.tokenizer = tokenizer

    def corpus(self, paths: Sequence[Path], context: int, seed: int) -> Corpus:
        """Read the text at the paths, with the end-of-text token after each document."""
        documents, tokenizer = Documents(paths, TEXT_COST), Tokenizer(self.tokenizer)
        ids = array.array("i")
        for document in documents:
            for run in tokenizer.encode(document):
                ids.extend(run)
        if len(ids) <= 2 * context:
            raise UsageError(
                f"{documents.source} is too short: it has {len(ids)} tokens, and "
                f"--context {context} needs {2 * context + 1}"
            )
        tokens = torch.frombuffer(ids, dtype=torch.int32)
        if tokens.max() >= self.config.vocab_size:
            raise UsageError(
                f"the tokenizer has more than the model's {self.config.vocab_size} tokens"
            )
        return Corpus(tokens, context, seed, VALIDATION_TOKENS)

    def save(self, model: Any, folder: Path) -> None:
        """Write what plain transformers loads. The folder appears whole or not at all."""
        state = {k: v for k, v in model.state_dict().items() if not k.endswith(STATE_KEY)}
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
        try:
            model.save_pretrained(staging / folder.name, state_dict=state)
            self.tokenizer.save_pretrained(staging / folder.name)
        except BaseException as error:  # each file's writer has errors of its own
            shutil.rmtree(staging, ignore_errors=True)
            if isinstance(error, Exception):
                raise UsageError(f"cannot write {folder}: {_in_one_line(error)}") from None
            raise
        try:
            (staging / folder.name).replace(folder)
        except OSError as error:
            raise UsageError(f"cannot write {folder} ({error.strerror}); see {staging}") from None
        shutil.rmtree(staging)


class FineTuner(Trainer):
    """A Trainer of `settings.model`."""

    def _build_model(self) -> nn.Module:
        settings = self.settings
        assert settings.model is not None
        dtype = torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
        torch.manual_seed(settings.seed)
        model: nn.Module = _load_whole(settings.model, dtype=dtype)
        model.to(self.device).train()
        if settings.recipe != NO_RECIPE:
            ottava.convert(model, settings.recipe, weights=settings.weights)
        return model

    def step(self, windows: Tensor) -> float:
        # Dropout depends on the step alone, so a twin and a resumed run draw the same.
        torch.manual_seed((self.settings.seed * 0x9E3779B1 + self.steps_done) % 2**32)
        return super().step(windows)

    def _logits(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.model(tokens, use_cache=False).logits
        return logits


class _AsLoaded(FineTuner):
    def _build_model(self) -> nn.Module:
        assert self.settings.model is not None
        model: nn.Module = _load_whole(self.settings.model)
        # Widening keeps the values as they were loaded, and spares a CPU slow 16-bit products.
        return model.to(self.device, torch.float32 if self.settings.dtype == "float32" else None)


def plain_loss(name: str, settings: Settings, device: torch.device, corpus: Corpus) -> float:
    """Return the validation loss of what `from_pretrained` gives by default, without FP8."""
    return _AsLoaded(replace(settings.twin(), model=name), device).evaluate(corpus.validation)
