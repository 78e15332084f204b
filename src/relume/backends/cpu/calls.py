"""What all the CPU's ops share. Kernels trust their arguments, so each op checks its shapes."""

from relume.backends.cpu.operands import CpuRows, CpuVector
from relume.backends.cpu.recording import Recording
from relume.types.errors import ModelError

NO_ROWS = (0, 0, 0, 0)


def require(fits: bool, op: str) -> None:
    if not fits:
        raise ModelError(f"the model's shapes do not fit together in {op}")


class KernelCalls:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._call, self._same_rows = recording, recording.call, recording.same_rows

    def _alike(self, x: CpuRows, y: CpuRows) -> bool:
        return x.width == y.width and self._same_rows(x, y)

    def _map(self, kernel: str, x: CpuRows, *arguments: int | float | CpuRows) -> CpuRows:
        """Call a kernel whose output has the shape of `x`."""
        out = self._recording.rows(x.count, x.width)
        self._call(kernel, out, x, *arguments)
        return out

    def _address(self, vector: CpuVector | None, length: int, op: str) -> int:
        """Of a vector that may be absent."""
        require(vector is None or len(vector) == length, op)
        self._recording.keep(vector)
        return 0 if vector is None else vector.address
