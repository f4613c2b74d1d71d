"""A part of a fit's state that stays on its GPU from one `partial_fit` to the next."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onnxloom.values import Tensor

if TYPE_CHECKING:
    from onnxloom.training.fitting.devices import Device


class Resident(Mapping[str, Tensor]):
    """Reads as arrays on the host, which are fetched when the first is asked for. `arrays` are those on the device."""

    def __init__(self, device: "Device", arrays: dict[str, Tensor]) -> None:
        self.device, self.arrays = device, arrays

    @cached_property
    def _fetched(self) -> dict[str, Tensor]:
        with self.device.active():
            return {name: self.device.get(array) for name, array in self.arrays.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Tensor]:
        return copy.deepcopy(self._fetched, memo)
