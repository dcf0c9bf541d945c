"""What a compiled kernel's machine code shows. These are conditions that speed needs, not measurements of it."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import triton

_SASS_OPCODE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)")
_AMDGCN_OPCODE = re.compile(r"^\s+((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", re.MULTILINE)
_GLOBAL_LOAD = re.compile(r"LDG(STS)?(\.|$)|(global|buffer)_load_")
_TENSOR_CORE = re.compile(r"[HIDQ]G?MMA|UTC\w*MMA|v_(mfma|wmma)")
_WIDTHS = {
    128: r"\.128|dwordx4|b128",
    96: r"dwordx3|b96",
    64: r"\.64|dwordx2|b64",
    16: r"\.[US]16|short|[uib]16",
    8: r"\.[US]8|byte|[ui]8",
}


@dataclass(frozen=True)
class Code:
    registers: int  # per thread
    spilled: int  # bytes per thread
    shared_memory: int  # bytes per program
    threads: int  # per program
    source: bytes | str = field(repr=False)  # a cubin, or AMD's assembly

    @classmethod
    def of(cls, kernel: Any) -> Code:
        """From one of Triton's compiled kernels."""
        metadata = kernel.metadata
        if "cubin" in kernel.asm:
            source = kernel.asm["cubin"]
            usage = _run(triton.knobs.nvidia.cuobjdump.path, "-res-usage", source)
            patterns = (r"REG:(\d+)", r"STACK:(\d+)")
        else:
            source = usage = kernel.asm["amdgcn"]
            patterns = (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
        registers, spilled = (int(re.findall(pattern, usage)[0]) for pattern in patterns)
        return cls(registers, spilled, metadata.shared, metadata.num_warps * metadata.target.warp_size, source)

    @property
    def listing(self) -> str:
        if isinstance(self.source, str):
            return self.source
        return _run(triton.knobs.nvidia.nvdisasm.path, "-c", self.source)

    @functools.cached_property
    def opcodes(self) -> Counter[str]:
        """As written, so a loop's body counts once. Disassembled on first use, which tuning never comes to."""
        pattern = _AMDGCN_OPCODE if isinstance(self.source, str) else _SASS_OPCODE
        return Counter(opcode for opcode in pattern.findall(self.listing) if opcode != "NOP")

    @property
    def instructions(self) -> int:
        return self.opcodes.total()

    @property
    def tensor_core_instructions(self) -> int:
        return sum(count for opcode, count in self.opcodes.items() if _TENSOR_CORE.match(opcode))

    @property
    def loads(self) -> dict[int, int]:
        """How many instructions load from global memory, by their width in bits, the widest first."""
        widths: Counter[int] = Counter()
        for opcode, count in self.opcodes.items():
            if _GLOBAL_LOAD.match(opcode):
                widths[next((bits for bits, mark in _WIDTHS.items() if re.search(mark, opcode)), 32)] += count
        return dict(sorted(widths.items(), reverse=True))


def _run(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool, option, file.name], capture_output=True, text=True, check=True).stdout
