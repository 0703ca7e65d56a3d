"""Tables as aligned lines of text."""

from collections.abc import Sequence


def table_lines(rows: Sequence[Sequence[object]], text_columns: int) -> list[str]:
    """Align rows in columns: the first ``text_columns`` to the left, the others to the right."""
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
