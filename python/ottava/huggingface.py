"""What convert needs to know of Hugging Face models, without importing transformers."""

from torch import nn

_HEAD_NAMES = ("classifier", "score", "classification_head", "qa_outputs")
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def sensitive_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Output heads and routers, whose rounding errors go straight into a softmax."""
    found: dict[nn.Module, str] = {}
    for pretrained in model.modules():
        if not hasattr(type(pretrained), "get_output_embeddings"):
            continue
        head = pretrained.get_output_embeddings()  # type: ignore[operator]
        if head is not None:
            found.update(dict.fromkeys(head.modules(), "output head"))
        for name, module in pretrained.named_modules():
            if name in _HEAD_NAMES:
                found.update(dict.fromkeys(module.modules(), "output head"))
            elif name.rpartition(".")[2] in _ROUTER_NAMES:
                found.update(dict.fromkeys(module.modules(), "router"))
    return found
