"""LoRA over a base at one byte a weight: python lora.py MODEL TEXT_FILE OUTPUT_FOLDER"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ottava

name, text_file, output = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(Path(text_file).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
ottava.convert(model, weights="packed").to(device).train()  # only FP8 codes reach the device
print(ottava.summary(model))

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)
for batch in torch.utils.data.DataLoader(tokens.to(device).unfold(0, 64, 64), 8, shuffle=True):
    model(batch, labels=batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model.merge_and_unload().save_pretrained(output)  # or model.save_pretrained, for the adapter alone
tokenizer.save_pretrained(output)
