"""One attention block in a seeded random spelling, with feeds that pad it on either side."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from support.models import random_normal

WIDTH = 12
LOWEST = float(np.finfo(np.float32).min)
CHOICES = {
    "opset": (11, 14, 17, 18, 23),
    "axes": ("named", "named", "unnamed", "static"),
    "source": ("self", "self", "cross", "cache"),
    "kv_heads": (1, 2, 3),
    "group_size": (1, 1, 2, 3),
    "value_size": (4, 4, 4, 8),
    "projection": ("separate", "separate", "Gather", "Split", "channels"),
    "layout": ("heads", "heads", "merged", "einsum", "sequence_first", "transposed_weights"),
    "repeat": ("Expand", "Tile", "broadcast"),
    "scale": ("none", "projection", "query", "both", "Mul", "Div", "after_mask", "per_head"),
    "qk_norm": (False, False, True),
    "padding": ("none", "additive", "keep", "fill", "added_selection"),
    "causal": ("none", "none", "ranges", "Trilu", "table", "window"),
    "fill": (LOWEST, LOWEST, -np.inf, -1e9),
    "position_bias": (False, False, True),
    "softmax": ("plain", "plain", "Cast", "Dropout", "max_subtraction"),
    "guard": (False, True),
    "softcap": (False,),
    "branch": (False, False, False, True),
}
STATIC_SIZES = (2, 5, 3)


class SpelledAttention:
    """`choices` fixes some keys of `CHOICES`. The seed draws the others."""

    def __init__(self, seed, **choices):
        self.rng = np.random.default_rng(seed)
        vars(self).update({key: values[self.rng.integers(len(values))] for key, values in CHOICES.items()} | choices)
        if self.source != "self" or self.group_size > 1 or self.value_size != 4 or self.scale == "projection":
            self.projection = "separate"
        if self.source == "cross" or (self.causal == "Trilu" and self.opset < 14):
            self.causal = "none"
        self.qk_norm &= self.opset >= 17
        self.guard |= self.fill == -np.inf
        self.head_count = self.kv_heads * self.group_size
        self.nodes, self.initializers, self.caches = [], [], {}

    def __repr__(self):
        return str({key: getattr(self, key) for key in CHOICES})

    def add_node(self, op_type, *inputs, output_count=1, **attributes):
        names = [item if isinstance(item, str) else self.add_constant(item) for item in inputs]
        outputs = [f"v{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, f"{op_type}_{len(self.nodes)}", **attributes))
        return outputs[0] if output_count == 1 else outputs

    def add_constant(self, value):
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(onnx.numpy_helper.from_array(array, f"c{len(self.initializers)}"))
        return self.initializers[-1].name

    def add_weight(self, *shape):
        return random_normal(self.rng.integers(1000), *shape, scale=0.4)

    def add_size(self, value, axis):
        return self.add_node("Gather", self.add_node("Shape", value), [axis])

    def add_shape(self, *sizes):
        return self.add_node("Concat", *(size if isinstance(size, str) else [size] for size in sizes), axis=0)

    def add_reshape(self, value, *sizes):
        return self.add_node("Reshape", value, self.add_shape(*sizes))

    def add_transpose(self, value, *permutation):
        return self.add_node("Transpose", value, perm=permutation)

    def build_model(self):
        batch, length, past = STATIC_SIZES
        total = {"self": length, "cross": length + 2, "cache": length + past}[self.source]
        if self.axes != "static":
            names = ("batch", "length", "past", "length" if self.source == "self" else "total")
            batch, length, past, total = names if self.axes == "named" else (None,) * 4
        shapes = {"x": (batch, length, WIDTH)} | ({"memory": (batch, total, WIDTH)} if self.source == "cross" else {})
        if self.source == "cache":
            shapes |= {"past_key": (batch, self.kv_heads, past, 4)}
            shapes |= {"past_value": (batch, self.kv_heads, past, self.value_size)}
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        inputs.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, (batch, total)))
        results = {"y": self.build_block()} | self.caches

        def declare_outputs(prefix):
            ranks = {name: 3 if name == "y" else 4 for name in results}
            return [
                helper.make_tensor_value_info(prefix + name, TensorProto.FLOAT, [None] * ranks[name])
                for name in results
            ]

        prefix = "inner_" * self.branch
        nodes = self.nodes + [helper.make_node("Identity", [value], [prefix + name]) for name, value in results.items()]
        if self.branch:
            inputs.append(helper.make_tensor_value_info("flag", TensorProto.BOOL, ()))
            branch = helper.make_graph(nodes, "branch", [], declare_outputs(prefix))
            nodes = [helper.make_node("If", ["flag"], list(results), then_branch=branch, else_branch=branch)]
        graph = helper.make_graph(nodes, "attention", inputs, declare_outputs(""), self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=11)

    def iter_feeds(self):
        """Yield feeds with left padding, right padding, a wholly masked row, and one token."""
        cases = [((3, 7, 0), slice(3)), ((2, 4, 6), slice(-2, None)), ((2, 3, 2), slice(None)), ((1, 1, 4), slice(0))]
        for seed, (sizes, padded) in enumerate(cases):
            batch, length, past = STATIC_SIZES if self.axes == "static" else sizes
            total = {"self": length, "cross": length + 2, "cache": length + past}[self.source]
            feed = {"x": random_normal(seed, batch, length, WIDTH), "attention_mask": np.ones((batch, total), np.int64)}
            feed["attention_mask"][0, padded] = 0
            if self.source == "cross":
                feed["memory"] = random_normal(seed + 10, batch, total, WIDTH)
            if self.source == "cache":
                feed["past_key"] = random_normal(seed + 10, batch, self.kv_heads, past, 4)
                feed["past_value"] = random_normal(seed + 20, batch, self.kv_heads, past, self.value_size)
            yield feed | ({"flag": np.array(seed % 2 == 0)} if self.branch else {})

    def build_block(self):
        self.batch, self.length = self.add_size("x", 0), self.add_size("x", 1)
        query, key, value = self.build_projections()
        if self.qk_norm:
            query, key = (self.add_node("LayerNormalization", item, 1 + self.add_weight(4)) for item in (query, key))
        if self.source == "cache":
            key = self.caches["present_key"] = self.add_node("Concat", "past_key", key, axis=2)
            value = self.caches["present_value"] = self.add_node("Concat", "past_value", value, axis=-2)
        self.total = self.add_size(key, 2)
        key, value = self.repeat_heads(key, 4), self.repeat_heads(value, self.value_size)
        if self.scale in ("query", "both"):
            query = self.add_node("Mul", 0.7, query)
        if self.scale == "both":
            key = self.add_node("Div", key, 1.3)
        if self.layout == "merged" and self.repeat == "broadcast" and self.group_size > 1 == self.kv_heads:
            self.layout = "heads"
        output = self.multiply_values(self.build_weights(self.multiply_keys(query, key)), value)
        output = self.add_reshape(output, self.batch, self.length, -1)
        return self.add_node("MatMul", output, self.add_weight(self.head_count * self.value_size, WIDTH))

    def build_projections(self):
        """Return the query, key and value as [batch, heads, length, size]."""
        heads = self.head_count
        if self.projection != "separate":
            packed = self.add_node("MatMul", "x", self.add_weight(WIDTH, 12 * heads))
            if self.projection == "channels":
                packed = self.add_transpose(self.add_reshape(packed, 0, 0, heads, 12), 0, 2, 1, 3)
                return [self.add_node("Slice", packed, [start], [start + 4], [-1]) for start in (0, 4, 8)]
            packed = self.add_transpose(self.add_reshape(packed, 0, 0, 3, heads, 4), 2, 0, 3, 1, 4)
            if self.projection == "Gather":
                return [self.add_node("Gather", packed, index) for index in range(3)]
            parts = self.add_node("Split", packed, output_count=3, **({"num_outputs": 3} if self.opset >= 18 else {}))
            return [self.add_reshape(part, self.batch, heads, self.length, 4) for part in parts]
        memory = "memory" if self.source == "cross" else "x"
        results = []
        for source, count, size in (
            ("x", heads, 4),
            (memory, self.kv_heads, 4),
            (memory, self.kv_heads, self.value_size),
        ):
            value = self.add_transpose(source, 1, 0, 2) if self.layout == "sequence_first" else source
            value = self.add_node("MatMul", value, self.add_weight(WIDTH, count * size))
            if self.scale == "projection" and not results:
                value = self.add_node("Mul", value, 0.5)
            value = self.add_reshape(value, self.add_size(value, 0), self.add_size(value, 1), -1, size)
            results.append(
                self.add_transpose(value, *((1, 2, 0, 3) if self.layout == "sequence_first" else (0, 2, 1, 3)))
            )
        return results

    def repeat_heads(self, value, size):
        if self.group_size == 1 or (self.repeat == "broadcast" and self.kv_heads == 1):
            return value
        value = self.add_reshape(value, 0, 0, 1, self.total, size)
        value = self.add_node(self.repeat.replace("broadcast", "Expand"), value, [1, 1, self.group_size, 1, 1])
        return self.add_reshape(value, self.batch, self.head_count, self.total, size)

    def multiply_keys(self, query, key):
        if self.layout == "einsum" and self.opset > 11:
            query, key = (self.add_transpose(item, 0, 2, 1, 3) for item in (query, key))
            return self.add_node("Einsum", query, key, equation="bqhd, bkhd -> bhqk")
        if self.layout != "merged":
            return self.add_node("MatMul", query, self.add_transpose(key, 0, 1, 3, 2))
        query, key = self.add_reshape(query, -1, self.length, 4), self.add_reshape(key, -1, self.total, 4)
        scores = self.add_node("MatMul", query, self.add_transpose(key, 0, 2, 1))
        return self.add_reshape(scores, self.batch, self.head_count, self.length, self.total)

    def multiply_values(self, weights, value):
        """Return the output as [batch, length, heads, size]."""
        if self.layout == "einsum" and self.opset > 11:
            return self.add_node("Einsum", weights, value, equation="bhqk,bhkd->bqhd")
        if self.layout == "transposed_weights":
            operands = (self.add_transpose(item, 0, 1, 3, 2) for item in (value, weights))
            return self.add_transpose(self.add_node("MatMul", *operands), 0, 3, 1, 2)
        if self.layout == "merged":
            weights = self.add_reshape(weights, -1, self.length, self.total)
            value = self.add_reshape(value, -1, self.total, self.value_size)
        output = self.add_node("MatMul", weights, value)
        if self.layout == "merged":
            output = self.add_reshape(output, self.batch, self.head_count, self.length, self.value_size)
        return self.add_transpose(output, 0, 2, 1, 3)

    def build_weights(self, scores):
        if self.scale in ("Mul", "Div"):
            scores = self.add_node(self.scale, scores, 0.6)
        if self.scale == "per_head":
            scores = self.add_node("Mul", scores, self.add_weight(self.head_count, 1, 1))
        if self.softcap:
            scores = self.add_node("Mul", self.add_node("Tanh", self.add_node("Div", scores, 2.0)), 2.0)
        if self.position_bias:
            table = self.add_weight(self.head_count, 16, 16)
            bias = self.add_node("Slice", table, [0, 0], self.add_shape(self.length, self.total), [1, 2])
            scores = self.add_node("Add", bias, scores)
        scores = self.apply_padding(self.apply_causal_mask(scores))
        if self.scale == "after_mask":
            scores = self.add_node("Mul", scores, 0.5 if self.fill != -1e9 else 2.0)
        if self.softmax == "max_subtraction":
            arguments, attributes = (([-1],), {}) if self.opset >= 18 else ((), {"axes": [-1]})
            scores = self.add_node("Sub", scores, self.add_node("ReduceMax", scores, *arguments, **attributes))
        if self.softmax == "Cast":
            scores = self.add_node("Cast", scores, to=TensorProto.DOUBLE)
        self.weights = weights = self.add_node("Softmax", scores, axis=3)
        if self.softmax == "Cast":
            weights = self.add_node("Cast", weights, to=TensorProto.FLOAT)
        if self.guard:
            weights = self.add_node("Where", self.add_node("IsNaN", weights), 0.0, weights)
        return self.add_node("Dropout", weights) if self.softmax == "Dropout" else weights

    def apply_causal_mask(self, scores):
        if self.causal == "none":
            return scores
        past = self.add_node("Sub", self.total, self.length)
        if self.causal == "Trilu":
            fills = self.add_node("Expand", self.fill, self.add_shape(self.length, self.total))
            return self.add_node("Add", scores, self.add_node("Trilu", fills, self.add_node("Add", past, [1])))
        if self.causal == "table":
            table = np.tri(16, dtype=bool)[None, None]
            visible = self.add_node(
                "Slice", table, self.add_shape(past, 0), self.add_shape(self.total, self.total), [2, 3]
            )
        else:
            start, end = (self.add_node("Gather", size, 0) for size in (past, self.total))
            rows, columns = (
                self.add_reshape(self.add_node("Range", start, end, 1), -1, 1),
                self.add_node("Range", 0, end, 1),
            )
            visible = self.add_node("Not", self.add_node("Greater", columns, rows))
            if self.causal == "window":
                visible = self.add_node("And", visible, self.add_node("Less", self.add_node("Sub", rows, columns), 3))
        return self.add_node("Where", visible, scores, self.fill)

    def apply_padding(self, scores):
        if self.padding == "none":
            return scores
        mask = self.add_reshape("attention_mask", 0, 1, 1, -1)
        if self.padding == "additive":
            hidden = self.add_node("Sub", 1.0, self.add_node("Cast", mask, to=TensorProto.FLOAT))
            return self.add_node("Add", scores, self.add_node("Mul", hidden, max(self.fill, LOWEST)))
        if self.padding == "fill":
            return self.add_node("Where", self.add_node("Equal", mask, 0), self.fill, scores)
        visible = self.add_node("Cast", mask, to=TensorProto.BOOL)
        if self.padding == "keep":
            return self.add_node("Where", visible, scores, self.fill)
        return self.add_node("Add", scores, self.add_node("Where", visible, 0.0, self.fill))
