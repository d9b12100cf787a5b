"""The names here are those that ONNX Runtime gives the nodes it rewrites or inserts."""

from burnish.engine.runtime.ort_session import ProviderAssignment
from burnish.engine.runtime.placement import compute_placement
from burnish.engine.targets.registry import CPU
from support.models import parse_model, to_ir

MODEL = """g (float[2] x) => (float[2] y) {
    [Gather] a = Neg(x)
    [left] b = Abs(a)
    [right] c = Relu(a)
    [merged] d = Identity(c)
    [last] y = Add(b, d)
}"""


def compute_test_placement(on_target, on_cpu):
    assignments = [ProviderAssignment("Device", (node,)) for node in on_target]
    assignments += [ProviderAssignment(CPU.provider, (node,)) for node in on_cpu]
    placement = compute_placement(to_ir(parse_model(MODEL)), assignments, "Device")
    return placement.target_nodes, placement.cpu_nodes, placement.partitions


def test_nodes_on_a_second_gpu_provider_split_the_model_and_are_not_cpu_nodes():
    providers = {"Gather": "Device", "left": "CUDAExecutionProvider", "right": "Device", "last": "Device"}
    assignments = [ProviderAssignment(provider, ((name, "Abs"),)) for name, provider in providers.items()]
    placement = compute_placement(to_ir(parse_model(MODEL)), assignments, "Device")
    assert (placement.target_nodes, placement.cpu_nodes, placement.partitions) == (3, (), 2)
    assert placement.notes == ("Nodes that fall back to CUDA: 1, first left.",)


def test_rewritten_nodes_get_their_names_back_and_inserted_ones_are_left_out():
    on_target = [("Gather", "Neg"), ("last_token_7", "Add"), ("Transpose_token_3", "Transpose")]
    on_cpu = [("left/GeluFusion/", "Gelu"), ("Gather_token_840", "Gather"), ("InsertedPrecisionFreeCast_a", "Cast")]
    assert compute_test_placement(on_target, on_cpu)[:2] == (2, ("left",))


def test_a_node_of_unknown_origin_is_still_counted():
    assert compute_test_placement([("last", "Add")], [("_inlfunc_f_n0", "Abs")])[1] == ("_inlfunc_f_n0",)


def test_parallel_branches_on_the_cpu_split_the_model_once():
    assert compute_test_placement([("Gather", "Neg"), ("last", "Add")], [("left", "Abs"), ("right", "Relu")])[2] == 2


def test_a_cpu_node_at_the_edge_does_not_split_the_model():
    assert compute_test_placement([("left", "Abs"), ("right", "Relu"), ("last", "Add")], [("Gather", "Neg")])[2] == 1
