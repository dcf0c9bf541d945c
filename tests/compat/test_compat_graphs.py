"""Private names that the rewrite uses still do what it needs."""

import torch

from tritonops._compat import graphs


def test_fake_calls_keep_sizes_symbolic():
    def backend(graph, _):
        x = next(node for node in graph.graph.nodes if node.op == "call_function").meta["example_value"]
        with x.fake_mode, graphs.as_dynamo_traces():
            torch.ops.aten.upsample_nearest2d.vec(x, None, [2.0, 2.0])
            states.append(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher))
        return graph

    states = []
    run = torch.compile(lambda x: x + 1, backend=backend, dynamic=True)
    assert [run(torch.ones(2, 3, n, n + 1)).shape[2] for n in (4, 6)] == [4, 6] and states == [True]
