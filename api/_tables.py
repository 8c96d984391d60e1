"""Tables in plain text."""

from collections.abc import Iterable, Sequence


def aligned(rows: Iterable[Sequence[object]], numbers_from: int | None = None) -> str:
    """Rows in columns. Those from `numbers_from` on are aligned on the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first_number = len(widths) if numbers_from is None else numbers_from
    return "\n".join(
        "  ".join(
            cell.ljust(width) if position < first_number else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
