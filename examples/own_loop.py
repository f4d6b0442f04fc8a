"""Fine-tune with your own loop: python own_loop.py MODEL TEXT_FILE OUTPUT_FOLDER"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ottava

name, text_file, output = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
tokens = tokenizer(Path(text_file).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device).train()

ottava.convert(model, weights="packed")
optimizer = ottava.optim.AdamW(model.parameters(), lr=5e-5, max_grad_norm=1.0)

for batch in torch.utils.data.DataLoader(tokens.to(device).unfold(0, 64, 64), 8, shuffle=True):
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")

model.save_pretrained(output)
tokenizer.save_pretrained(output)
