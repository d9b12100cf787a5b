"""Small graphs whose numbers go wrong in a careless fp16 conversion."""

import numpy as np

from support import fp16_format_graphs
from support.fp16 import (
    FLOAT32_MIN,
    ModelBuilderRegistry,
    as_float32,
    as_int64,
    create_matmul_model,
    create_row_feed,
    create_weight,
)
from support.models import parse_model, random_normal

GRAPHS = ModelBuilderRegistry(fp16_format_graphs.GRAPHS)

# Norms


@GRAPHS.register_builder
def rms_norm_by_reciprocal():
    body = """squares = Mul(h, h)
        power = ReduceMean <axes = [-1]> (squares)
        safe = Add(power, eps)
        root = Sqrt(safe)
        inverse = Reciprocal(root)
        unit = Mul(h, inverse)
        scaled = Mul(gain, unit)
        y = MatMul(scaled, w)"""
    return create_matmul_model(body, eps=as_float32(1e-6), gain=1 + random_normal(2, 16, scale=0.1)), create_row_feed(
        900
    )


@GRAPHS.register_builder
def rms_norm_between_casts():
    body = """wide = Cast <to = 1> (h)
        squares = Pow(wide, two)
        power = ReduceMean <axes = [-1]> (squares)
        safe = Add(power, eps)
        root = Sqrt(safe)
        unit = Div(wide, root)
        back = Cast <to = 1> (unit)
        scaled = Mul(gain, back)
        y = MatMul(scaled, w)"""
    return create_matmul_model(
        body, two=as_float32(2), eps=as_float32(1e-6), gain=1 + random_normal(2, 16, scale=0.1)
    ), create_row_feed(900)


@GRAPHS.register_builder
def layer_norm_spelled_out():
    body = """mean = ReduceMean <axes = [-1]> (h)
        centred = Sub(h, mean)
        squares = Pow(centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        safe = Add(variance, eps)
        root = Sqrt(safe)
        unit = Div(centred, root)
        scaled = Mul(unit, gain)
        moved = Add(scaled, shift)
        y = MatMul(moved, w)"""
    return create_matmul_model(
        body, two=as_float32(2), eps=as_float32(1e-12), gain=1 + random_normal(2, 16) / 9, shift=random_normal(3, 16)
    ), create_row_feed(700)


@GRAPHS.register_builder
def variance_from_moments():
    body = """mean = ReduceMean <axes = [-1]> (h)
        squares = Mul(h, h)
        moment = ReduceMean <axes = [-1]> (squares)
        mean_squared = Mul(mean, mean)
        variance = Sub(moment, mean_squared)
        inverse = Pow(variance, minus_half)
        centred = Sub(h, mean)
        y = Mul(centred, inverse)"""
    return create_matmul_model(body, minus_half=as_float32(-0.5)), create_row_feed(500)


@GRAPHS.register_builder
def length_by_einsum():
    body = """energy = Einsum <equation = "ij,ij->i"> (h, h)
        length = Sqrt(energy)
        column = Unsqueeze(length, last)
        y = Div(h, column)"""
    return create_matmul_model(body, last=as_int64([-1])), create_row_feed(400)


@GRAPHS.register_builder
def length_with_a_floor():
    body = """length = ReduceL2 <axes = [-1]> (h)
        safe = Clip(length, floor)
        wide = Expand(safe, size)
        unit = Div(h, wide)
        y = MatMul(unit, w)"""
    x = create_row_feed(300)["x"]
    x[2] = 0
    return create_matmul_model(body, floor=as_float32(1e-12), size=as_int64([6, 16])), {"x": x}


@GRAPHS.register_builder
def instance_norm_of_large_values():
    text = """g (float[1,2,24,24] x) => (float[1,2,24,24] y) {
        h = Conv(x, w)
        y = InstanceNormalization(h, gain, shift)
    }"""
    model = parse_model(text, w=random_normal(1, 2, 2, 1, 1), gain=as_float32([1, 2]), shift=as_float32([0, 1]))
    return model, {"x": random_normal(0, 1, 2, 24, 24, scale=500)}


@GRAPHS.register_builder
def batch_norm_with_extreme_variances():
    text = """g (float[1,2,4,4] x) => (float[1,2,4,4] y) {
        h = Conv(x, w)
        large = BatchNormalization(h, gain, zero, zero, huge)
        y = BatchNormalization <epsilon = 1e-12> (large, one, zero, zero, tiny)
    }"""
    constants = {
        "huge": as_float32([1e6, 4]),
        "tiny": as_float32([1e-8, 1]),
        "one": as_float32([1, 1]),
        "zero": as_float32([0, 0]),
    }
    return parse_model(text, w=random_normal(1, 2, 2, 1, 1), gain=as_float32([1, 1]), **constants), {
        "x": random_normal(0, 1, 2, 4, 4)
    }


# Masks


def _attention(masking, *, inputs, **constants):
    body = f"""keys = Transpose(x)
        [scoring] scores = MatMul(h, keys)
        {masking}
        [softmax] shares = Softmax <axis = -1> (masked)
        [mixing] y = MatMul(shares, x)"""
    return create_matmul_model(body, inputs=inputs, **{"w": create_weight(1) / 4} | constants)


_FUTURE = np.triu(np.ones((6, 6), bool), 1)


@GRAPHS.register_builder
def mask_by_where():
    model = _attention("masked = Where(hidden, lowest, scores)", inputs=", bool[6,6] hidden", lowest=FLOAT32_MIN)
    return model, create_row_feed() | {"hidden": _FUTURE}


@GRAPHS.register_builder
def mask_of_minus_infinity():
    return _attention(
        "masked = Add(scores, mask)", inputs="", mask=as_float32(np.where(_FUTURE, -np.inf, 0))
    ), create_row_feed()


@GRAPHS.register_builder
def mask_by_constant_of_shape():
    masking = """size = Shape(scores)
        filled = ConstantOfShape <value = float[1] {-3.4028234e38}> (size)
        mask = Trilu(filled, one)
        masked = Add(scores, mask)"""
    return _attention(masking, inputs="", one=as_int64(1)), create_row_feed()


@GRAPHS.register_builder
def two_masks_and_a_floor():
    masking = """real = Cast <to = 1> (present)
        absent = Sub(one, real)
        padding = Mul(absent, lowest)
        spread = Expand(padding, size)
        both = Add(spread, causal)
        summed = Add(scores, both)
        masked = Max(summed, lowest)"""
    constants = {
        "one": as_float32(1),
        "lowest": FLOAT32_MIN,
        "size": as_int64([6, 6]),
        "causal": as_float32(_FUTURE * FLOAT32_MIN),
    }
    return _attention(masking, inputs=", int64[1,6] present", **constants), create_row_feed() | {
        "present": as_int64([[1, 1, 1, 1, 0, 0]])
    }


@GRAPHS.register_builder
def mask_subtracted_then_scaled():
    masking = """penalty = Mul(hidden, billion)
        lowered = Sub(scores, penalty)
        masked = Div(lowered, two)"""
    return _attention(
        masking, inputs=", float[6,6] hidden", billion=as_float32(1e9), two=as_float32(2)
    ), create_row_feed() | {"hidden": as_float32(_FUTURE)}


@GRAPHS.register_builder
def mask_given_as_input():
    model = _attention("masked = Add(scores, mask)", inputs=", float[6,6] mask")
    return model, create_row_feed() | {"mask": as_float32(_FUTURE * FLOAT32_MIN)}


@GRAPHS.register_builder
def lowest_before_a_maximum():
    body = """filled = Where(hidden, lowest, h)
        y = ReduceMax <axes = [0]> (filled)"""
    hidden = np.arange(6)[:, None] > 3
    return create_matmul_model(
        body, inputs=", bool[6,1] hidden", outputs="float[1,16] y", lowest=FLOAT32_MIN
    ), create_row_feed() | {"hidden": hidden}


# Exponentials and logarithms


@GRAPHS.register_builder
def softmax_by_hand():
    body = """sharp = Mul(h, six)
        powers = Exp(sharp)
        total = ReduceSum(powers, last)
        shares = Div(powers, total)
        y = MatMul(shares, w)"""
    return create_matmul_model(body, six=as_float32(6), last=as_int64([-1])), create_row_feed()


@GRAPHS.register_builder
def attention_normalised_last():
    body = """powers = Exp(h)
        mixed = MatMul(powers, w)
        total = ReduceSum(powers, last)
        y = Div(mixed, total)"""
    return create_matmul_model(body, last=as_int64([-1])), create_row_feed(5)


@GRAPHS.register_builder
def logarithm_of_softmax():
    return create_matmul_model("shares = Softmax(h)\ny = Log(shares)"), create_row_feed(8)


@GRAPHS.register_builder
def softplus_by_hand():
    return create_matmul_model(
        "powers = Exp(h)\nmore = Add(powers, one)\nsoft = Log(more)\ny = MatMul(soft, w)", one=as_float32(1)
    ), create_row_feed(9)


@GRAPHS.register_builder
def gelu_with_a_cube():
    body = """square = Mul(h, h)
        cube = Mul(square, h)
        small = Mul(cube, factor)
        inner = Add(h, small)
        bent = Tanh(inner)
        gate = Add(bent, one)
        y = Mul(h, gate)"""
    return create_matmul_model(body, factor=as_float32(0.044715), one=as_float32(1)), create_row_feed(60)


@GRAPHS.register_builder
def quiet_waveform():
    return create_matmul_model(
        "quiet = Mul(h, level)\nbent = Tanh(quiet)\ny = Identity(bent)", level=as_float32(0.005)
    ), create_row_feed()


# Positions, indices and lengths


@GRAPHS.register_builder
def rotary_positions():
    body = """where = Cast <to = 1> (positions)
        angles = MatMul(where, frequencies)
        both = Concat <axis = -1> (angles, angles)
        cosines = Cos(both)
        turned = Mul(h, cosines)
        y = MatMul(turned, w)"""
    model = create_matmul_model(
        body, inputs=", int64[6,1] positions", frequencies=as_float32([1e4 ** -(np.arange(8) / 8)])
    )
    return model, create_row_feed() | {"positions": 3001 + np.arange(6)[:, None]}


@GRAPHS.register_builder
def time_step_embedding():
    body = "angles = Gemm(time, frequencies)\nwaves = Sin(angles)\ny = Add(h, waves)"
    model = create_matmul_model(body, inputs=", float[6,1] time", frequencies=as_float32([np.linspace(0.1, 1, 16)]))
    return model, create_row_feed() | {"time": as_float32(np.linspace(900.3, 999.7, 6)[:, None])}


@GRAPHS.register_builder
def bias_by_distance():
    masking = """steps = Range(start, end, one)
        bias = Mul(steps, slope)
        masked = Add(scores, bias)"""
    return _attention(
        masking, inputs="", start=as_float32(4000), end=as_float32(4006), one=as_float32(1), slope=as_float32(0.3)
    ), create_row_feed()


@GRAPHS.register_builder
def length_from_a_layer():
    body = """[durations] logs = MatMul(x, v)
        durations = Exp(logs)
        whole = Ceil(durations)
        total = ReduceSum <keepdims = 0> (whole)
        count = Cast <to = 7> (total)
        frames = Range(zero, count, one)
        y = Identity(h)"""
    return create_matmul_model(
        body, outputs="float[6,16] y, int64[N] frames", v=create_weight(2) * 2, zero=as_int64(0), one=as_int64(1)
    ), create_row_feed()


@GRAPHS.register_builder
def fraction_of_a_large_number():
    body = "scaled = Mul(place, width)\nwhole = Floor(scaled)\npart = Sub(scaled, whole)\ny = Mul(h, part)"
    return create_matmul_model(body, inputs=", float[6,1] place", width=as_float32(3000)), create_row_feed() | {
        "place": np.abs(random_normal(5, 6, 1))
    }


@GRAPHS.register_builder
def sampling_grid():
    text = """g (float[1,2,4,900] x, float[1,3,3,2] flow) => (float[1,2,3,3] y) {
        h = Conv(x, w)
        grid = Tanh(flow)
        y = GridSample(h, grid)
    }"""
    return parse_model(text, w=random_normal(1, 2, 2, 1, 1)), {
        "x": random_normal(0, 1, 2, 4, 900),
        "flow": random_normal(2, 1, 3, 3, 2),
    }


# Sums and constants


@GRAPHS.register_builder
def long_sums():
    text = """g (float[6000,16] x) => (float[1,16] mean, float[6000,16] running) {
        h = MatMul(x, w)
        sizes = Abs(h)
        mean = ReduceMean <axes = [0]> (sizes)
        running = CumSum(sizes, zero)
    }"""
    return parse_model(text, w=create_weight(1), zero=as_int64(0)), {"x": random_normal(0, 6000, 16, scale=30)}


@GRAPHS.register_builder
def mean_by_a_product():
    text = """g (float[6000,16] x) => (float[1,16] y) {
        h = MatMul(x, w)
        sizes = Abs(h)
        y = MatMul(evenly, sizes)
    }"""
    return parse_model(text, w=create_weight(1), evenly=np.full((1, 6000), 1 / 6000, np.float32)), {
        "x": random_normal(0, 6000, 16)
    }


@GRAPHS.register_builder
def wide_average_pool():
    text = """g (float[1,2,96,96] x) => (float[1,2,1,1] y) {
        h = Conv(x, w)
        positive = Relu(h)
        y = GlobalAveragePool(positive)
    }"""
    return parse_model(text, w=random_normal(1, 2, 2, 1, 1)), {"x": random_normal(0, 1, 2, 96, 96, scale=50)}


@GRAPHS.register_builder
def constants_that_multiply_up():
    body = """once = Mul(h, thousand)
        twice = Mul(once, thousand)
        positive = Relu(twice)
        mixed = MatMul(positive, w)
        back = Div(mixed, thousand)
        y = Div(back, thousand)"""
    return create_matmul_model(body, thousand=as_float32(1000)), create_row_feed()


@GRAPHS.register_builder
def tiny_weights_scaled_back():
    return create_matmul_model(
        "small = MatMul(h, v)\ny = Mul(small, million)", v=create_weight(2) * 1e-6, million=as_float32(1e6)
    ), create_row_feed()


@GRAPHS.register_builder
def offset_added_and_removed():
    return create_matmul_model(
        "up = Add(h, offset)\ndown = Sub(up, offset)\ny = MatMul(down, w)", offset=as_float32(3000)
    ), create_row_feed()


@GRAPHS.register_builder
def raw_input_far_from_zero():
    text = """g (float[6,16] x) => (float[6,16] y) {
        centred = Sub(x, usual)
        y = MatMul(centred, w)
    }"""
    return parse_model(text, w=create_weight(1), usual=as_float32(100)), {"x": 100 + create_row_feed(0.1)["x"]}


@GRAPHS.register_builder
def old_clip_with_default_bounds():
    return create_matmul_model(
        "low = Clip <min = 0.0> (h)\ny = MatMul(low, w)", opset=9, ir_version=4
    ), create_row_feed()
