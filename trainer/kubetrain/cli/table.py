"""Prints columns, as kubectl does."""

import re
from collections.abc import Sequence

from kubetrain.client.explain import printable


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """A cell stays on its line, and does not get to drive the terminal."""
    texts = [[re.sub(r"[\t\n\u2028\u2029]", " ", printable(str(cell))) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        print("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
