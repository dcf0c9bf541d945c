"""A compiled graph depends on the entries that its own calls can find, in memory and on disk, and on no others."""

import pytest
import torch
import torch._inductor.config
from support import DEVICE, call
from torch._dynamo.testing import CompileCounter
from tuning_support import TARGET, cache_dir, entry_for  # noqa: F401

import tritonops
from tritonops._configs import lookups, store
from tritonops._configs.keys import Key
from tritonops._tuning import workloads

pytestmark = pytest.mark.usefixtures("cache_dir")


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def norm(x):
    return tritonops.layer_norm(x, x.shape[-1:])


def rows(count, width=256):
    return torch.ones(count, width, device=DEVICE)


def tune(x, op="layer_norm", **keywords):
    store.add(TARGET.name, [entry_for(call(op, x, x.shape[-1:], **keywords).request())])


def cache_key(function, *inputs):
    """Inductor's settings, as a compiler finds them."""
    found = []

    def backend(graph, _):
        found.append(torch._inductor.config.save_config_portable())
        return graph

    torch.compiler.reset()
    torch.compile(function, backend=backend)(*inputs)
    return found[0]


def test_only_its_own_entry_makes_a_graph_compile_again():
    counter = CompileCounter()
    compiled = torch.compile(norm, backend=counter, dynamic=False)
    compiled(rows(8))
    others = [(rows(8, 512), {}), (rows(64), {}), (rows(8).half(), {}), (rows(8), {"activation": "relu"})]
    for x, keywords in [*others, (rows(8), {"op": "rms_norm"})]:
        tune(x, **keywords)
        compiled(rows(8))
    assert counter.frame_count == 1
    tune(rows(8))
    compiled(rows(8))
    tune(rows(12))  # within reach, but not the nearest
    compiled(rows(8))
    assert counter.frame_count == 2


def test_a_dynamic_graph_follows_the_entries_of_all_its_sizes():
    counter, x = CompileCounter(), rows(8)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(norm, backend=counter)
    compiled(x)
    tune(rows(4096))
    compiled(x)
    assert counter.frame_count == 2


def test_inductors_caches_are_keyed_by_the_release_and_a_graphs_own_entries(monkeypatch):
    untuned, unrelated = cache_key(norm, rows(8)), cache_key(lambda x: x + 1, rows(8))
    tune(rows(8, 512))
    assert cache_key(norm, rows(8)) == untuned
    tune(rows(8))
    tuned = cache_key(norm, rows(8))
    assert tuned != untuned and cache_key(lambda x: x + 1, rows(8)) == unrelated
    monkeypatch.setattr("tritonops._core.release.identity", lambda: "the next one")
    assert cache_key(norm, rows(8)) != tuned


def test_the_backends_own_ops_key_the_caches_too():
    def key():
        found = []
        backend = tritonops.Backend(compiler=lambda graph, _: found.append(dict(marked())) or graph)
        torch.compiler.reset()
        torch.compile(lambda x: torch.nn.functional.layer_norm(x, (256,)), backend=backend)(rows(8))
        return found

    def marked():
        return torch._inductor.config.unsafe_marked_cacheable_functions

    untuned = key()
    tune(rows(8))
    assert key() != untuned


def test_a_question_is_the_same_in_any_layout():
    """Inductor may give an op its operands in another layout than they were traced in."""
    for workload in workloads.load():
        arguments, definition = workload.arguments(), tritonops._integration.operator.OPERATORS[workload.op].definition
        dense = {name: item.contiguous() if torch.is_tensor(item) else item for name, item in arguments.items()}
        keys = (Key.of(definition.request((), each, TARGET)) for each in (arguments, dense))
        assert len({lookups.question(TARGET.name, key, varies=False) for key in keys}) == 1, workload.name
