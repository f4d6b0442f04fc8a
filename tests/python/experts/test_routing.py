import pytest
import torch

from ottava.experts.routing import Routing


def sorted_by_hand(choices, experts, single_launch, alignment):
    """The index of the choice in each row, or None for padding, and the end of each run."""
    rows, ends = [], []
    for expert in range(experts):
        run = [i for i, choice in enumerate(choices) if choice == expert]
        while len(run) % alignment or (not run and single_launch and alignment > 1):
            run.append(None)
        rows += run
        ends.append(len(rows))
    return rows, ends


@pytest.mark.parametrize("single_launch", [False, True])
@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize(("tokens", "experts"), [(0, 2), (1, 1), (3, 9), (200, 5)])
def test_choices_are_sorted_stably_into_runs(tokens, experts, alignment, single_launch, device):
    choices = torch.randint(experts, (2, tokens), dtype=torch.int32, device=device).t()
    rows, ends = sorted_by_hand(choices.flatten().tolist(), experts, single_launch, alignment)
    routing = Routing(choices, experts, single_launch, alignment)
    numbers = torch.arange(1.0, tokens + 1, device=device).unsqueeze(1)
    dispatched = routing.dispatch(numbers)

    spare = len(dispatched) - len(rows)
    expected = [0 if i is None else i // 2 + 1 for i in rows] + [0] * spare
    assert dispatched.flatten().tolist() == expected
    assert routing.groups.offsets.tolist() == [*ends[:-1], ends[-1] + spare * single_launch]
    owners = [sum(end <= row for end in ends[:-1]) for row in range(len(dispatched))]
    assert routing.row_experts.tolist() == owners
    assert torch.equal(routing.combine(dispatched, torch.ones_like(choices)), 2 * numbers)


def test_more_rows_than_int32_counts_are_refused(device):
    with pytest.raises((ValueError, RuntimeError), match="the limit is 2147483647"):
        Routing(torch.zeros(1, 1, dtype=torch.int64, device=device), 2**16, False, 2**16)
