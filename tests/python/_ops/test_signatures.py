"""ops.pyi, against which mypy checks each call, says what the operators' schemas say."""

import ast
from pathlib import Path

import torch

from ottava._ops import ops

NAMES = {"ScalarType": "torch.dtype", "Device": "torch.device", "SymInt": "int"}


def annotation(kind, sequence):
    if kind.kind() == "OptionalType":
        return f"{annotation(kind.getElementType(), sequence)} | None"
    if kind.kind() == "ListType":
        return f"{sequence}[{annotation(kind.getElementType(), sequence)}]"
    return NAMES.get(str(kind), str(kind))


def signature(schema):
    results = [annotation(result.real_type, "list") for result in schema.returns] or ["None"]
    return (
        [(each.name, annotation(each.real_type, "Sequence")) for each in schema.arguments],
        results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]",
    )


def test_the_stub_has_each_operators_signature():
    stub = ast.parse(Path(ops.__file__).with_suffix(".pyi").read_text())
    declared = {
        node.name: (
            [(each.arg, ast.unparse(each.annotation)) for each in node.args.args],
            ast.unparse(node.returns),
        )
        for node in stub.body
        if isinstance(node, ast.FunctionDef)
    }
    operators = {k: v for k, v in vars(ops).items() if isinstance(v, torch._ops.OpOverload)}
    assert declared == {name: signature(each._schema) for name, each in operators.items()}
