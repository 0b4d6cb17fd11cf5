"""The unit that tasks hold and the prefix cache indexes."""

from dataclasses import dataclass

Key = tuple[int, bytes]  # the number of a cache group, and the digest of all tokens up to a block's end


@dataclass(eq=False, slots=True)
class Block:
    """What one cache group keeps of `block_size` tokens, or one recurrent state."""

    pages: list[int]
    references: int = 1
    key: Key | None = None  # while it is in the prefix cache, or was when that was reset
    end: int = 0  # with a key: the tokens up to the block's end
