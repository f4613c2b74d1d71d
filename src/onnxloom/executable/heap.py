"""The memory that a run asks for as it goes, when sizes come from data."""

from onnxloom.executable import abi
from onnxloom.executable.arenas import address_of, give_back, take_arena
from onnxloom.values import Tensor


class Heap:
    """It starts as the rest of the run's arena, and gets further chunks if that is too little."""

    __slots__ = ("_chunks", "arena")

    def __init__(self, arena: Tensor) -> None:
        self.arena = arena
        self._chunks: list[Tensor] = []

    def extend(self) -> None:
        arena = self.arena
        # A fraction of what there is already, so that a run comes back only a few times.
        chunk = take_arena(max(int(arena[abi.NEEDED_BYTES]), self._nbytes() // 4))
        self._chunks.append(chunk)
        arena[abi.HEAP] = address_of(chunk)
        arena[abi.HEAP_END] = address_of(chunk) + chunk.nbytes

    def give_back(self) -> None:
        """The next run gets one arena that holds it all."""
        if not self._chunks:
            give_back(self.arena)
            return
        unused = int(self.arena[abi.HEAP_END] - self.arena[abi.HEAP])
        give_back(take_arena(self._nbytes() - unused))

    def _nbytes(self) -> int:
        return self.arena.nbytes + sum(chunk.nbytes for chunk in self._chunks)
