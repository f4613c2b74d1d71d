"""onnxruntime's ways to say where a value lies. Here that is always the CPU's memory."""

from dataclasses import dataclass
from enum import IntEnum

from onnxloom.errors import OnnxLoomError, quoted


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: int = OrtAllocatorType.ORT_ARENA_ALLOCATOR
    device_id: int = 0
    mem_type: int = OrtMemType.DEFAULT

    def __post_init__(self) -> None:
        check_device(self.name)


class OrtDevice:
    """The CPU, which onnxruntime numbers 0 in every respect."""

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        check_device(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id


class OrtArenaCfg:
    """Accepted and ignored: all sessions of a process share their scratch memory as it is."""

    def __init__(self, *settings: object) -> None:
        pass


def create_and_register_allocator(memory_info: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Accepted and ignored, as `OrtArenaCfg` is."""


def create_and_register_allocator_v2(
    provider: str, memory_info: OrtMemoryInfo, options: object, arena: OrtArenaCfg | None
) -> None:
    """Accepted and ignored, as `OrtArenaCfg` is."""


def check_device(name: str) -> None:
    if str(name).lower() != "cpu":
        raise OnnxLoomError(f"Values lie in the CPU's memory, so the device must be 'cpu', not {quoted(name)}.")
