from collections.abc import Callable

def take(
    before_sent: bytes,
    before_ids: bytes,
    first: int,
    last: int,
    quoted: tuple[bytes, ...],
    sockets: list[tuple[Callable[[], bool], Callable[[], int], Callable[[bytes], None], int, bytes, bytes]],
    steps: list[list[int]],
    times: list[float],
    reading: list[float],
    longest_tick: float,
    frame: bytes,
    /,
) -> bool: ...
