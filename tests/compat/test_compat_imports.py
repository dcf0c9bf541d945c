"""Only `_compat` uses private names of torch or Triton, and importing the library stays light."""

import re
import subprocess
import sys
from pathlib import Path

import tritonops


def test_the_import_leaves_out_what_only_tools_need():
    script = "import sys, tritonops; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    unwanted = ("tritonops._testing", "tritonops.bench", "tritonops.autotune", "torch._dynamo", "torch._inductor")
    assert "tritonops._ops" in loaded and not [name for name in loaded if name.startswith(unwanted)]


def test_no_other_module_uses_a_private_name():
    root = Path(tritonops.__file__).parent
    private = re.compile(
        r"\b(torch|triton)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\b\S* import .*\b_[a-zA-Z]"
        r"|\._(parameters|buffers|modules)\b"
    )
    found = [
        f"{path.relative_to(root)}: {line.strip()}"
        for path in root.rglob("*.py")
        if path.relative_to(root).parts[0] not in ("_compat", "bench")  # which has to reach into its rivals
        for line in path.read_text().splitlines()
        if private.search(line.replace("torch.ops.tritonops._", ""))
    ]
    assert not found
