import argparse

import pytest
import torch

import ottava
from ottava.tools.cli import main
from ottava.tools.cli.flags import add_arguments


def test_flags_join_a_users_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    line = "--lr 0.5 --recipe Rowwise --weights packed --quant-states MXFP8 --quant-grads"
    assert vars(add_arguments(parser).parse_args(line.split())) == {
        "lr": 0.5,
        "recipe": "rowwise",
        "weights": "packed",
        "quant_states": "mxfp8",
        "quant_grads": "fp16",
    }


def test_defaults_go_straight_to_convert():
    arguments = add_arguments(argparse.ArgumentParser()).parse_args([])
    layer = ottava.convert(torch.nn.Linear(4, 4), arguments.recipe, weights=arguments.weights)
    assert layer.recipe == ottava.Linear(4, 4).recipe
    assert (arguments.quant_states, arguments.quant_grads) == ("fp32", None)


@pytest.mark.parametrize(
    "line",
    [
        "train --steps 0",
        "train --batch -1",
        "train --lr nan",
        "train --lr fast",
        "train --seed 4294967296",
        "train --recipe fp4",
        "train --device cuda:99",
        "bench --shape 16x0",
        "bench --shape 16x16:diagonal",
    ],
)
def test_a_bad_value_names_its_flag(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert f"argument {line.split()[1]}:" in capsys.readouterr().err
