"""Rewrites the norms and pools of an FX graph, from Dynamo or `torch.export`, into fused custom ops.

`graph` says what a node is, reads and writes. `match` finds what one op could replace, and checks that it may. `decide`
chooses among the matches. `pipeline` runs the three in turn.
"""

from .dynamo import Backend, backend
from .exported import rewrite

__all__ = ["Backend", "backend", "rewrite"]
