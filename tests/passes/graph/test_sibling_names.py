"""Branches that reuse value names, as those of Optimum's merged decoders do."""

from burnish.passes.graph import inference, traversal
from support.models import parse_model, to_ir


def test_each_branch_gets_its_own_shapes():
    def create_branch(name, sizes):
        return f"""{name} () => (float[?,?] result) {{
            rows = Constant<value_ints=[{sizes[0]}]>()
            columns = Constant<value_ints=[{sizes[1]}]>()
            shape = Concat<axis=0>(rows, columns)
            matrix = Reshape(x, shape)
            result = Relu(matrix)
        }}"""

    branches = f"then_branch={create_branch('wide', (2, 6))}, else_branch={create_branch('tall', (4, 3))}"
    model = to_ir(parse_model(f"g (float[12] x, bool flag) => (float[?,?] y) {{ y = If<{branches}>(flag) }}"))
    inference.annotate_model(model)
    reshapes = (node for node in traversal.iter_nodes(model.graph) if node.op_type == "Reshape")
    assert {tuple(node.outputs[0].shape) for node in reshapes} == {(2, 6), (4, 3)}
