"""Tables of text, as they are printed."""

from collections.abc import Container

Table = list[tuple[str, ...]]


def aligned(table: Table, numbers: Container[int] = ()) -> list[str]:
    """A line for each row. The columns in `numbers` are set to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if i in numbers else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    ]
