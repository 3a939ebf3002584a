"""What went wrong inside a Triton kernel."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .literal import Literal

Access = Literal["load", "store", "atomic", "assert"]
_VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}


@dataclass(frozen=True)
class KernelFault:
    """An access outside an argument's memory, or a `tl.device_assert` that does not hold."""

    name: str  # of the kernel that was launched; the line may be in a helper of it
    file: str
    line: int
    program_id: tuple[int, ...]
    access: Access
    code: str | None = None
    argument: str | None = None  # the parameter whose pointer was used
    offset: int | None = None  # from that pointer, in elements
    size: int | None = None  # the elements from that pointer to the end of its storage
    assertion: str | None = None  # the message of a failed assert
    overflow_line: int | None = None  # where a valid offset wrapped round in 32 bits

    def describe(self, element: str | None = None, value: object = None) -> str:
        """One sentence with no full stop. `element` and `value` are the integer that was used."""
        file = re.split(r"[/\\]", self.file)[-1]
        kernel = f"Triton kernel {self.name} ({file}:{self.line}, program {list(self.program_id)})"
        if self.access == "assert":
            what = f'fails its assert "{self.assertion}"' if self.assertion else "fails an assert"
        else:
            what = f"{_VERBS[self.access]} {self.argument} at offset {self.offset}"
            what += f", outside its {self.size} elements"
        if self.overflow_line is not None:
            what += f", after a 32-bit overflow on line {self.overflow_line}"
        return f"{kernel} {what}" + ("" if value is None else f", where {element} is {value}")
