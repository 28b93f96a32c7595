import dataclasses
import warnings

import pytest

import lanewise as lw
from lanewise.plugin_api import API_VERSION, GraphOptimizer, Routine
from lanewise.plugin_api.errors import OptimizerWarning, PluginError
from tests.graph.helpers import NO_FUSION, assert_as_eager, normal, working_ops
from tests.processes import output_of


def make(optimize=lambda self, graph, context: None, **members):
    usual = {"name": "mine", "device_type": "CPU", "api_version": API_VERSION, "optimize": optimize}
    return type("Mine", (GraphOptimizer,), usual | members)()


@pytest.fixture
def register():
    registered = []

    def add(*arguments, **members):
        lw.register_optimizer(optimizer := make(*arguments, **members))
        registered.append(optimizer)

    yield add
    for optimizer in registered:
        lw.unregister_optimizer(optimizer)


def sample(x):
    y = lw.exp(x) + lw.exp(x)
    x += 1
    x *= 2
    return y, lw.sin(x), lw.sum(x)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"device_type": None}, "'device_type'"),
        ({"name": "a b"}, "'name'"),
        ({"optimize": GraphOptimizer.optimize}, "optimize"),
        ({"api_version": (2, 0)}, "API 2.0"),
        ({"passes": {"pruning": False}}, "'pruning' must be one of"),
        ({"name": "algebra"}, "built-in pass"),
        ({"name": "fusion"}, "already an optimizer 'fusion' for CPU"),
    ],
)
def test_registration_is_checked(members, message):
    with pytest.raises(lw.errors.Error, match=message):
        lw.register_optimizer(make(**members))


def test_it_is_created_once_for_its_device_type_and_destroyed():
    events, names = [], ("create", "optimize", "destroy")
    callbacks = {x: lambda self, *given, x=x: events.append(x) for x in names}
    lw.register_optimizer(optimizer := make(device_type="GPU", **callbacks))
    for device in ("cpu", "sim", "sim"):
        lw.function(lw.exp).graph(lw.ones(2, device=device))
    lw.unregister_optimizer(optimizer)
    assert events == ["create", "optimize", "optimize", "destroy"]


def test_it_is_destroyed_at_exit():
    code = """
        class Mine(lw.plugin_api.GraphOptimizer):
            name, device_type, api_version = "mine", "CPU", (1, 0)
            optimize = lambda self, graph, context: None
            destroy = lambda self: print("destroyed")
        lw.register_optimizer(Mine())
        lw.function(lw.exp)(lw.ones(1))
    """
    assert output_of(code) == "destroyed"


def test_the_order_is_by_priority_and_then_by_name(register):
    for name, priority in (("b", 0), ("late", -200), ("a", 0), ("early", 5)):
        register(name=name, priority=priority)
    names = [step.name for step in lw.function(lw.exp).explain(normal(2))]
    assert names[-7:-2] == ["early", "a", "b", "fusion", "late"]


def test_what_it_is_told(register):
    seen = {}
    register(lambda self, graph, context: seen.update(graph=graph, context=context))

    def fn(x, flag):
        x += 1
        return lw.cond(flag, lw.exp, lw.sin, x), lw.sum(x, axis=0)

    lw.function(fn).graph(normal(2, 3), lw.asarray(True))
    graph, context = seen.values()
    by_op = {node.op_name: node for node in graph.nodes}
    assert context.nodes_to_preserve == {"x", "flag", by_op["Assign"].name}
    assert [value.spec for value in context.fetches] == [(lw.float32, (2, 3)), (lw.float32, (3,))]
    assert "Exp" in working_ops(context.lookup(by_op["Cond"].calls[0]))
    assert context.lookup("Add").commutative
    with pytest.raises(LookupError, match="'Absent' is neither"):
        context.lookup("Absent")


@pytest.mark.parametrize("setting", ["default", "on", "off"])
@pytest.mark.parametrize("user", [None, True, False])
def test_a_plugin_can_only_veto_a_pass(register, user, setting):
    register(passes={"common_subexpressions": setting})
    register(name="other", passes={"common_subexpressions": "on"})
    passes = NO_FUSION | ({} if user is None else {"common_subexpressions": user})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = lw.function(lambda x: lw.exp(x) + lw.exp(x), passes=passes).graph(normal(2))
    assert working_ops(graph).count("Exp") == (2 if user is False or setting == "off" else 1)
    assert len(caught) == (user is True and setting == "off")


def test_an_optimizer_that_is_off_has_no_veto(register):
    register(passes={"fusion": "off"})
    graph = lw.function(lambda x: lw.exp(x) + 1, passes={"mine": False}).graph(normal(2))
    assert working_ops(graph) == ["Fused"]


def test_an_unknown_pass():
    with pytest.raises(ValueError, match=r"no pass 'fuse'; there are .*fusion"):
        lw.function(lw.exp, passes={"fuse": False})


def without_writes(graph, context):
    return graph.with_nodes([node for node in graph.nodes if not node.writes])


def mislabelled(graph, context):
    first = dataclasses.replace(graph.nodes[0], op=lw.get_op("Isnan"))
    return graph.with_nodes([first, *graph.nodes[1:]])


def with_shared_outputs(graph, context):
    return graph.with_nodes(graph.nodes, [*graph.inputs * 2, graph.outputs[2]])


BROKEN = {
    "ZeroDivisionError": lambda graph, context: 1 / 0,
    "returned a str": lambda graph, context: "graph",
    "changed the graph's inputs": lambda graph, context: dataclasses.replace(graph, inputs=()),
    "no earlier node gives": lambda graph, context: graph.with_nodes(graph.nodes[::-1]),
    "their count": lambda graph, context: graph.with_nodes(graph.nodes, graph.outputs[:1]),
    "no longer have the memory": with_shared_outputs,
    "nodes to preserve": without_writes,
    "make nodes with context.node": mislabelled,
    "cannot replace": lambda graph, context: context.rewrite(lambda node: graph.inputs[0]),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_after_a_failure_the_previous_graph_runs(register, cause):
    register(lambda self, graph, context: BROKEN[cause](graph, context))
    with pytest.warns(OptimizerWarning, match=f"without optimizer 'mine'.*{cause}"):
        assert_as_eager(sample, normal(3), traced=lw.function(sample))
    with pytest.raises(PluginError, match=cause):
        lw.function(sample, strict=True)(normal(3))


def test_a_failed_create_is_destroyed_and_tried_again(register):
    events = []
    register(create=lambda self: 1 / len(events), destroy=lambda self: events.append("destroy"))
    with pytest.raises(PluginError, match="ZeroDivisionError"):
        lw.function(lw.exp, strict=True)(normal(2))
    assert lw.function(lw.exp, strict=True)(lw.zeros(1)).tolist() == [1]
    assert events == ["destroy"]


def test_a_pattern_is_swapped_for_a_routine(register):
    class Softplus(Routine):
        name = "Softplus"

        def run(self, inputs, outputs):
            outputs[0][...] = lw.logaddexp(inputs[0], 0)

    def optimize(self, graph, context):
        def swap(node):
            if inner := node.op_name == "Log1p" and context.producer(node.inputs[0], "Exp"):
                routine = Softplus()
                routine.outputs = [node.outputs[0].spec]
                return context.node(routine, inner.inputs).outputs
            return None

        return context.rewrite(swap)

    def with_a_write_between(x):
        power = lw.exp(x)
        x += 1
        return lw.log1p(power)

    register(optimize)
    f = lw.function(lambda x: lw.log1p(lw.exp(x)), strict=True)
    assert working_ops(f.graph(lw.ones(1))) == ["Softplus"]
    assert f(lw.asarray([1000.0])).tolist() == [1000]
    assert_as_eager(with_a_write_between, normal(3))
