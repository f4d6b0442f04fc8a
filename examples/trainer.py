"""Fine-tune with transformers' Trainer: python trainer.py MODEL TEXT_FILE OUTPUT_FOLDER"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ottava

name, text_file, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(Path(text_file).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

ottava.convert(model, weights="packed")
trainer = Trainer(
    model,
    TrainingArguments(output, num_train_epochs=1, logging_steps=10, report_to="none"),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)],
    optimizer_cls_and_kwargs=(ottava.optim.AdamW, {"lr": 5e-5}),
)
trainer.train()

trainer.save_model()
tokenizer.save_pretrained(output)
