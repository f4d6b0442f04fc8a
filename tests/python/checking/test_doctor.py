import pytest

import ottava
from ottava.tools.cli import main
from ottava.tools.doctor import PROBES


def test_a_sound_machine_passes(device, capsys):
    assert main(["doctor", "--device", device.type]) == 0
    shown = capsys.readouterr().out
    assert shown.count("  ok\n") == len(PROBES)
    assert all(word in shown for word in (ottava.__version__, "torch", "CUDA", *ottava.RECIPES))


@pytest.mark.parametrize("fault", ["flipped code", "wrong product"])
def test_a_wrong_kernel_is_named_and_fails_the_command(plant, fault, capsys):
    plant(fault, after=30)
    assert main(["doctor", "--device", "cpu"]) == 1
    shown = capsys.readouterr().out
    assert shown.count("FAILED") == 1
    assert "FAILED\n    layer (root), recipe delayed, the " in shown
