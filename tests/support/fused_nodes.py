"""Seeded models of one fused node each, with random optional inputs and attributes."""

import numpy as np
import onnx
from onnx import helper

CONTRIB = "com.microsoft"


class FusedNodeFactory:
    """Each `create_*` method returns a model and its feed."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.batch, self.length = self.choose_item(1, 2, 3), self.choose_item(1, 2, 5)
        self.head_count, self.head_size = self.choose_item(2, 4), self.choose_item(16, 32)
        self.hidden_size = self.head_count * self.head_size

    def choose_item(self, *items):
        return items[self.rng.integers(len(items))]

    def choose_optional(self, item):
        return self.choose_item(item, None)

    def draw_floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def draw_integers(self, low, high, *shape):
        return self.rng.integers(low, high, shape).astype(np.int32)

    def draw_tokens(self, width=None, length=None):
        return self.draw_floats(self.batch, length or self.length, width or self.hidden_size)

    def draw_bias(self, key_count):
        leading = self.choose_item(1, self.batch), self.choose_item(1, self.head_count)
        return self.choose_optional(self.draw_floats(*leading, self.length, key_count))

    def draw_key_mask(self, key_count):
        raw_masks = [self.draw_integers(0, 2, self.batch, *axes, key_count) for axes in ((), (self.length,))]
        for mask in raw_masks:
            mask[..., 0] = 1
        return self.choose_item(None, self.draw_integers(1, key_count + 1, self.batch), *raw_masks)

    def build_model(self, op_type, inputs, outputs=("y",), *, domain=CONTRIB, opset=None, **attributes):
        opset = opset or self.choose_item(11, 13, 18, 21)
        feed = {f"x{index}": array for index, array in enumerate(inputs) if array is not None}
        names = [name if (name := f"x{index}") in feed else "" for index in range(len(inputs))]
        while not names[-1]:
            names.pop()
        node = helper.make_node(op_type, names, outputs, "fused", domain=domain, **attributes)
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        output_infos = [
            helper.make_tensor_value_info(name, getattr(onnx.TensorProto, "INT32" if name == "n" else "FLOAT"), None)
            for name in filter(None, outputs)
        ]
        graph = helper.make_graph([node], "g", input_infos, output_infos)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10), feed

    def create_gelu(self):
        x, bias = 3 * self.draw_tokens(), self.draw_floats(self.hidden_size)
        return self.choose_item(
            self.build_model("Gelu", [x]),
            self.build_model("Gelu", [x], domain="", opset=20, approximate=self.choose_item("none", "tanh")),
            self.build_model("BiasGelu", [x, bias]),
            self.build_model("FastGelu", [x, self.choose_optional(bias)]),
            self.build_model("QuickGelu", [x], alpha=self.choose_optional(1.0)),
        )

    def create_rms_norm(self):
        op_type, opset = self.choose_item(("RMSNormalization", 23), ("SimplifiedLayerNormalization", 17))
        x, axis = self.draw_tokens(), self.choose_item(-1, -2, 1, 2)
        inputs = [x, self.draw_floats(*x.shape[axis:])]
        return self.build_model(op_type, inputs, domain="", opset=opset, axis=axis, epsilon=self.choose_optional(0.1))

    def create_skip_norm(self):
        op_type, count = self.choose_item(("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1))
        skip = self.choose_item(self.draw_tokens(), self.draw_tokens()[:1], self.draw_tokens()[0])
        optional = [self.choose_optional(self.draw_floats(self.hidden_size)) for _ in range(count)]
        inputs = [self.draw_tokens(), skip, self.draw_floats(self.hidden_size), *optional]
        outputs = self.choose_item(["y"], ["y", "", "", "sum"])
        return self.build_model(op_type, inputs, outputs, epsilon=self.choose_optional(0.1))

    def create_embed_layer_norm(self):
        tokens, segments, mask, positions = (self.draw_integers(0, n, self.batch, self.length) for n in (7, 2, 2, 7))
        words, position_table, segment_table = (self.draw_floats(7, self.hidden_size) for _ in range(3))
        segments, segment_table = self.choose_item((segments, segment_table), (None, None))
        weights = [words, position_table, segment_table, *self.draw_floats(2, self.hidden_size)]
        inputs = [tokens, segments, *weights, self.choose_optional(mask), self.choose_optional(positions)]
        return self.build_model("EmbedLayerNormalization", inputs, ["y", "n", "sum"], epsilon=0.01)

    def create_rotary_embedding(self):
        width = self.choose_optional(self.head_size // 2)
        x = self.choose_item(
            self.draw_tokens(), self.draw_floats(self.batch, self.head_count, self.length, self.head_size)
        )
        tables = self.draw_floats(2, 12, (width or self.head_size) // 2)
        positions = self.draw_integers(0, 12, self.batch, self.length).astype(np.int64)
        options = {"interleaved": self.choose_item(0, 1), "rotary_embedding_dim": width, "num_heads": self.head_count}
        if self.choose_item(True, False):
            inputs = self.choose_item([x, *tables, positions], [x, *tables[:, positions]])
            return self.build_model("RotaryEmbedding", inputs, domain="", opset=23, **options)
        options["num_heads"] = self.head_count if width else self.choose_optional(self.head_count)
        return self.build_model("RotaryEmbedding", [x, self.choose_item(positions, np.array([3])), *tables], **options)

    def draw_attention_options(self):
        options = {"scale": self.choose_optional(0.3), "mask_filter_value": self.choose_optional(-3.0)}
        return {"num_heads": self.head_count, **options}

    def create_contrib_attention(self):
        past_length = self.choose_item(0, 0, 3)
        value_size = self.hidden_size if past_length else self.choose_item(self.hidden_size, self.head_count * 8)
        sizes, key_count = [self.hidden_size, self.hidden_size, value_size], self.length + past_length
        past = self.draw_floats(2, self.batch, self.head_count, past_length, self.head_size) if past_length else None
        ends_and_starts = np.array([key_count] * self.batch + [key_count // 2] * self.batch, np.int32)
        options = self.draw_attention_options() | {"unidirectional": self.choose_item(0, 1)}
        mask = self.choose_item(self.draw_key_mask(key_count), None if options["unidirectional"] else ends_and_starts)
        weights = [0.2 * self.draw_floats(24, sum(sizes)), self.draw_floats(sum(sizes))]
        inputs = [self.draw_tokens(24), *weights, mask, past, None if past_length else self.draw_bias(key_count)]
        options["qkv_hidden_sizes"] = None if value_size == self.hidden_size else sizes
        return self.build_model("Attention", inputs, ["y", "present"][: 1 + bool(past_length)], **options)

    def create_multi_head_attention(self):
        form = self.choose_item("self", "cached", "cross", "split_cross")
        key_count = self.length if form in ("self", "cached") else 6
        key, value = (self.draw_tokens(length=key_count) for _ in range(2))
        bias, past, outputs = self.choose_optional(self.draw_floats(3 * self.hidden_size)), [], ["y"]
        if form == "split_cross":
            key, value = self.draw_floats(2, self.batch, self.head_count, key_count, self.head_size)
        if form == "cached":
            past = self.draw_floats(2, self.batch, self.head_count, self.choose_item(0, 3), self.head_size)
            key_count, outputs = key_count + past.shape[3], ["y", "present_key", "present_value"]
        inputs = [self.draw_tokens(), key, value, bias, self.draw_key_mask(key_count), self.draw_bias(key_count), *past]
        options = self.draw_attention_options() | {
            "unidirectional": int("cross" not in form and self.choose_item(0, 1))
        }
        return self.build_model("MultiHeadAttention", inputs, outputs, **options)

    def create_standard_attention(self):
        opset, kv_count, has_past = self.choose_item(23, 24), self.choose_item(1, 2), self.choose_item(True, False)
        new_count = self.length if has_past else self.choose_item(self.length, 6)
        options = {"is_causal": self.choose_item(0, 1), "scale": self.choose_optional(0.3)}
        options["softcap"] = self.choose_optional(2.0)
        query, *pair = (
            self.draw_floats(self.batch, count, length, self.head_size)
            for count, length in ((self.head_count, self.length), (kv_count, new_count), (kv_count, new_count))
        )
        if self.choose_item(True, False):
            query, *pair = (x.swapaxes(1, 2).reshape(self.batch, x.shape[2], -1).copy() for x in (query, *pair))
            options |= {"q_num_heads": self.head_count, "kv_num_heads": kv_count}
        past = self.draw_floats(2, self.batch, kv_count, 3, self.head_size) if has_past else []
        key_count = new_count + 3 * has_past
        is_visible = self.draw_floats(self.length, key_count) > -0.5
        mask = self.choose_item(self.draw_bias(key_count), is_visible, np.where(is_visible, np.float32(0), -np.inf))
        outputs = ["y", "present_key", "present_value"] if has_past else ["y"]
        if opset == 24 and not has_past:
            past = [None, None, self.draw_integers(1, key_count + 1, self.batch).astype(np.int64)]
        return self.build_model("Attention", [query, *pair, mask, *past], outputs, domain="", opset=opset, **options)

    def create_group_query_attention(self):
        kv_count, past_length = self.choose_item(1, 2), self.choose_item(0, 4)
        if past_length and self.length > 1:
            self.batch = 1  # The kernel continues a prompt only for a single row.
        total = past_length + self.length
        lengths = self.draw_integers(1 if self.batch > 1 else total, total + 1, self.batch)
        parts = [self.draw_tokens(count * self.head_size) for count in (self.head_count, kv_count, kv_count)]
        parts = self.choose_item(parts, [np.concatenate(parts, axis=2), None, None])
        past = self.draw_floats(2, self.batch, kv_count, past_length, self.head_size)
        tables = self.choose_item([None, None], self.draw_floats(2, 12, self.choose_item(8, self.head_size // 2)))
        positions = (
            None if tables[0] is None else self.choose_optional(self.rng.integers(0, 5, (self.batch, self.length)))
        )
        sink = self.choose_optional(self.draw_floats(self.head_count))
        inputs = [
            *parts,
            *past,
            lengths - 1,
            np.array(total, np.int32),
            *tables,
            positions,
            self.draw_bias(total),
            sink,
        ]
        options = {"num_heads": self.head_count, "kv_num_heads": kv_count, "do_rotary": int(tables[0] is not None)}
        options |= {"rotary_interleaved": self.choose_item(0, 1), "scale": self.choose_optional(0.3)}
        options |= {"softcap": self.choose_optional(2.0), "smooth_softmax": self.choose_optional(1)}
        # Kernels differ on the window of a padding token.
        window_size = 2 if lengths.min() >= self.length else None
        options |= self.choose_item({}, {"local_window_size": window_size}, {"causal": 0})
        return self.build_model("GroupQueryAttention", inputs, ["y", "present_key", "present_value"], **options)
