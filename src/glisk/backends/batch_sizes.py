"""The sizes to which a GPU pads its decode steps, so that a few CUDA graphs serve them all."""

MIN_INTERMEDIATE_ROWS = 24  # Fewer rows cost as much as one: the time goes to reading weights.


def padded_rows(count: int) -> int:
    """Rounds up to a power of two, or to three quarters of one."""
    power = 1 << (count - 1).bit_length()
    between = power * 3 // 4
    return between if between >= max(count, MIN_INTERMEDIATE_ROWS) else power


def batch_sizes(limit: int) -> list[int]:
    """Returns a number of rows for each padded size, from `limit` down."""
    return sorted({min(padded_rows(count), limit) for count in range(1, limit + 1)}, reverse=True)
