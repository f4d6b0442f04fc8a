"""transformers' Trainer, Accelerate, and the examples."""

import copy
import runpy
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

import ottava
from ottava.weights import MODES
from reference import assert_identical

EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:fan_in_fan_out")


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def trainer_of(model, folder, device, optimizer=None, **options):
    rows = torch.arange(3, 35).view(2, 16).repeat(8, 1)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=1,
        save_steps=3,
        use_cpu=device.type == "cpu",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=optimizer and (ottava.optim.AdamW, {"lr": 3e-3} | optimizer),
    )


def losses(trainer):
    return [record["loss"] for record in trainer.state.log_history if "loss" in record]


@pytest.mark.parametrize(
    ("name", "recipe", "mode", "optimizer"),
    [
        ("llama", "tensorwise", "plain", None),
        ("llama", "delayed", "cached", None),
        ("gpt2", "rowwise", "packed", None),
        ("llama", "delayed", "plain", {"states": "fp8"}),
        ("gpt2", "mxfp8", "cached", {"states": "hif8"}),
        ("llama", "tensorwise", "packed", {"grads": "fp16"}),
        ("gpt-oss", "blockwise", "packed", {"grads": "fp16"}),
    ],
)
def test_trainer_tracks_high_precision_and_resumes(
    name, recipe, mode, optimizer, tiny, device, tmp_path
):
    plain = tiny(name)
    whole, resumed = (
        trainer_of(
            ottava.convert(copy.deepcopy(plain), recipe, weights=mode),
            tmp_path,
            device,
            optimizer,
            bf16=True,
        )
        for _ in range(2)
    )
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    twin = trainer_of(plain, tmp_path / "twin", device, bf16=True)
    twin.train()
    assert losses(twin)[-1] < losses(twin)[0] - 0.2
    assert losses(whole) == pytest.approx(losses(twin), rel=0.01)
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_accelerate(mode, tiny, batch, device, tmp_path):
    accelerator = accelerate.Accelerator(
        mixed_precision="bf16", gradient_accumulation_steps=2, cpu=device.type == "cpu"
    )
    model = ottava.convert(tiny("llama"), "delayed", weights=mode)
    inputs = batch(model)
    model, optimizer = accelerator.prepare(
        model, ottava.optim.AdamW(model.parameters(), 3e-3, grads="fp16")
    )

    def train():
        for _ in range(6):
            with accelerator.accumulate(model):
                loss = model(**inputs).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return loss.item()

    early = train()
    accelerator.save_state(tmp_path)
    late = train()
    accelerator.load_state(tmp_path)
    assert train() == late < early


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("example", ["own_loop", "trainer", "lora"])
def test_examples_improve_a_model(example, name, saved, text_file, tmp_path, monkeypatch):
    source, output = saved(name), tmp_path / "tuned"
    monkeypatch.setattr(sys, "argv", [example, *map(str, (source, text_file, output))])
    runpy.run_path(str(EXAMPLES / f"{example}.py"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(output)
    tokens = tokenizer(text_file.read_text()[:64], return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            tokens, labels=tokens
        ).loss
        for folder in (source, output)
    )
    assert after < before - 0.002
