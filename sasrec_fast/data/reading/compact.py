"""Dates written as bare digits. 20240202 is later than 20240201030000, though it is the smaller number."""

import numpy as np

# From a month, 202402, to a millisecond.
WIDTHS = (6, 8, 10, 12, 14, 17)
# Where each field after the year ends, and its range.
_FIELDS = ((6, 1, 12), (8, 1, 31), (10, 0, 24), (12, 0, 59), (14, 0, 60))


def of_width(values: np.ndarray, width: int) -> np.ndarray:
    """Which values spell a date in that many digits."""
    year = 10 ** (width - 4)
    found = (values >= 1900 * year) & (values < 2100 * year)
    for end, low, high in _FIELDS:
        if end <= width and found.any():
            field = values // 10 ** (width - end) % 100
            found &= (field >= low) & (field <= high)
    return found


def widened(values: np.ndarray, width: int) -> np.ndarray:
    """With zeros after each shorter date."""
    values = values.copy()
    for shorter in WIDTHS[: WIDTHS.index(width)]:
        values[of_width(values, shorter)] *= 10 ** (width - shorter)
    return values
