"""A whole training step of transformers' Llama, AdamW included: tokens x width x hidden x layers.

ottava runs with packed weights and its own optimizer. The peers keep weights and moments in the
chosen dtype, which is their fastest and smallest set-up; "mixed" is the usual one, which keeps them
in fp32 under autocast. A small vocabulary gives the blocks their share of a deep model; with all
of Llama-3-8B's layers, the vocabulary is its own too. The compiled columns compile each block.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import ottava
from ottava.optim import AdamW
from ottava.tools.bench.case import Case, Contender, Job, Options, Shape, Unavailable, compiled
from ottava.tools.bench.floor import layer_products
from ottava.tools.bench.peers import torchao_model

LLAMA_3_8B = (4096, 14336, 32)
LEARNING_RATE = 1e-4
HEADS_PER_KEY = 4


def shapes(options: Options) -> list[Shape]:
    if options.quick:
        return [Shape((64, 128, 128, 1))]
    # Four layers of Llama-3-8B, so that all contenders fit on one 80 GB card together.
    cuda = options.device.type == "cuda"
    return [Shape((8192, 4096, 14336, 4) if cuda else (1024, 512, 1792, 2))]


def vocabulary(shape: Shape) -> int:
    return 128256 if shape.sizes[1:] == LLAMA_3_8B else 256


def build_llama(shape: Shape, device: torch.device) -> nn.Module:
    try:
        from transformers import LlamaConfig, LlamaForCausalLM
    except ModuleNotFoundError as error:
        raise Unavailable("transformers is not installed") from error

    _, width, hidden, layers = shape.sizes
    if width % (2 * HEADS_PER_KEY):
        raise Unavailable(f"the width must be a multiple of {2 * HEADS_PER_KEY}")
    key_heads = width // 512 if width % 512 == 0 else 1
    config = LlamaConfig(
        vocab_size=vocabulary(shape),
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=HEADS_PER_KEY * key_heads,
        num_key_value_heads=key_heads,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model: nn.Module = LlamaForCausalLM(config)
    return model


def training_step(kind: str, compile: bool, recipe: str, shape: Shape, options: Options) -> Job:
    """Return a job that takes one step on a fixed batch, and returns the loss."""
    model = build_llama(shape, options.device)
    blocks = model.get_submodule("model.layers")
    if kind != "mixed":
        model.to(options.dtype)
    optimizer: torch.optim.Optimizer
    if kind == "ottava":
        ottava.convert(model, recipe, weights="packed")
        optimizer = AdamW(model.parameters(), LEARNING_RATE)
    else:
        if kind == "torchao":
            torchao_model(blocks, recipe)
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    if compile:
        for name, block in list(blocks.named_children()):
            setattr(blocks, name, compiled(block))

    tokens = shape.sizes[0]
    length = 2048 if options.device.type == "cuda" else 256
    batch = torch.randint(vocabulary(shape), (tokens,), device=options.device)
    batch = batch.view(-1, tokens if tokens % length else length)
    autocast = kind == "mixed" and options.dtype != torch.float32

    def step() -> object:
        with torch.autocast(options.device.type, options.dtype, enabled=autocast):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def cases(shape: Shape, options: Options) -> Iterator[Case]:
    tokens, width, hidden, layers = shape.sizes
    # Between them, a block's products are as large as those of one layer this wide.
    outputs = 2 * width + 2 * width // HEADS_PER_KEY + 3 * hidden

    def products() -> Job:
        of_block = layer_products(tokens, width, outputs, options)
        return lambda: all(of_block() for _ in range(layers))

    # A weight and its moments are read and written, and its gradient written and read.
    update_bytes = layers * width * outputs * 12
    for recipe in options.recipes:
        contenders: dict[str, Contender] = {
            kind + " compiled" * compile: partial(
                training_step, kind, compile, recipe, shape, options
            )
            for kind in ("ottava", options.dtype_name, "torchao")
            for compile in (False, True)
        }
        contenders["mixed"] = partial(training_step, "mixed", False, recipe, shape, options)
        yield Case(recipe, contenders, update_bytes, products, weigh=True)
