"""The sizes to which a GPU pads its decode steps, so that a few recordings serve them all."""

FINER_FROM = 24  # Fewer rows than this cost what one does: the time goes to reading weights.


def padded_rows(count: int) -> int:
    """Returns a power of two, or three quarters of one."""
    power = 1 << (count - 1).bit_length()
    between = power * 3 // 4
    return between if between >= max(count, FINER_FROM) else power


def batch_sizes(limit: int) -> list[int]:
    """Returns a number of rows for each padded size, from `limit` down."""
    return sorted({min(padded_rows(count), limit) for count in range(1, limit + 1)}, reverse=True)
