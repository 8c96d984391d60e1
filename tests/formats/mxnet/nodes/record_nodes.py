"""Records what MXNet 1.9.1 gives for one-node graphs, into nodes.json, which test_nodes.py reads.

Run it with a Python that has MXNet, and with MXNET_MKLDNN_ENABLED=0: there SoftmaxOutput does what
its documentation says. RNN then also needs MXNET_USE_MKLDNN_RNN=0. An input is a shape, for random
values, a list of the values themselves, or text with a dtype and then the values.
"""

import json
from pathlib import Path

import numpy as np

X, ROWS, C = (2, 3, 4, 5), (3, 4), (3,)
WHOLE = "int32 7 -3 5"
SMALL = (1, 2, 3, 4)
VARIANCE, POSITIVE = [0.5, 1.5, 2.0], [[0.5, 1.5, 2.0], [3.0, 0.25, 1.0]]
STATISTICS = C, C, C, VARIANCE
TIES = [[1, 0, -2, 1], [0.5, 3, 3, 0], [2, 2, 2, 2]]
OTHERS = [[1, 0, 3, 0], [0.5, -2, 4, 1], [0, 2, -3, 1.5]]
BINARY = (
    *("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal"),
    *("logical_and", "logical_or", "logical_xor", "mod", "hypot"),
)
HALVES = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, -1.7, 8388609]
STEPS, GATES = (3, 2, 2), {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}
USE = "use_sequence_length=True"
INTERLEAVED = "_contrib_interleaved_matmul"
RESIZE, ADAPTIVE = "_contrib_BilinearResize2D", "_contrib_AdaptiveAvgPooling2D"


def rnn(mode, layers, sides, more="", size=3):
    """A case with 3 units, whose state is projected to `size` if that is less."""
    width, state = GATES[mode] * 3, (layers * sides, 2)
    inputs = [2, *[sides * size] * (layers - 1)]
    count = sides * sum(width * (each + size + 2) + size * 3 * (size < 3) for each in inputs)
    text = f"mode={mode} state_size=3 num_layers={layers} bidirectional={sides > 1} {more}"
    return "RNN", text, STEPS, (count,), (*state, size), *[(*state, 3)] * (mode == "lstm")


# The operator, its attributes as they stand in a file, and its inputs.
CASES = [
    ("BatchNorm", "", (1, 3, 2, 2), *STATISTICS),
    ("BatchNorm", "fix_gamma=0 eps=1e-1 output_mean_var=1", (1, 3, 2, 2), *STATISTICS),
    ("BatchNorm", "fix_gamma=false axis=-1 cudnn_off=True", (2, 2, 3), *STATISTICS),
    ("BatchNorm_v1", "fix_gamma=False momentum=0.9", (1, 3, 2, 2), *STATISTICS),
    ("_contrib_SyncBatchNorm", "key=bn ndev=4 fix_gamma=False", (1, 3, 2, 2), *STATISTICS),
    ("InstanceNorm", "", (2, 3, 2, 2), C, C),
    ("LayerNorm", "axis=1 output_mean_var=True", (2, 3, 2), C, C),
    ("Convolution", "kernel=[2L,2L] num_filter=2 layout=None workspace=64", X, (2, 3, 2, 2), (2,)),
    ("Convolution", "kernel=3 num_filter=1 no_bias=1 stride=(2,)", (1, 2, 7), (1, 2, 3)),
    ("Convolution_v1", "kernel=(3,3) num_filter=1 no_bias=True pad=(1,1)", SMALL, (1, 2, 3, 3)),
    ("Deconvolution", "kernel=(2,2) num_filter=1 target_shape=(0,0)", SMALL, (2, 1, 2, 2)),
    ("Deconvolution", "kernel=(3,3) num_filter=1 stride=(2,2) target_shape=(6,8) no_bias=0",
     SMALL, (2, 1, 3, 3), (1,)),
    ("FullyConnected", "num_hidden=2 flatten=False", (2, 2, 3), (2, 3), (2,)),
    ("Embedding", "input_dim=3 output_dim=4 dtype=float32 sparse_grad=0", [-1, 1.7, 9], ROWS),
    ("LeakyReLU", "act_type=prelu", (1, 3, 2), C),
    ("LeakyReLU", "", ROWS),
    ("LRN", "nsize=3 alpha=0.5", (1, 3, 2, 2)),
    ("Dropout", "p=0.9 axes=() cudnn_off=False", ROWS),
    ("Pooling", "global_pool=True kernel=(7,7) pad=(1,1) pool_type=avg", X),
    ("Pooling", "kernel=(2,2) layout=NHWC count_include_pad=None p_value=None", (1, 3, 3, 2)),
    *(("Pooling_v1", f"kernel=(3,3) stride=(2,2) pad=(1,1) pool_type={kind} "
       f"pooling_convention={convention}", (1, 2, 4, 6))
      for kind in ("max", "avg", "sum") for convention in ("valid", "full")),
    *(("L2Normalization", f"mode={mode}", SMALL) for mode in ("instance", "channel", "spatial")),
    *(("SoftmaxActivation", f"mode={mode}", SMALL) for mode in ("instance", "channel")),
    ("SoftmaxOutput", "normalization=batch", (2, 3, 2), (2, 3)),
    ("SoftmaxOutput", "multi_output=True use_ignore=True", (2, 3, 2), (2, 2)),
    ("Softmax", "preserve_shape=True", (2, 3, 2), (2, 3)),
    *((head, "", ROWS, ROWS) for head in
      ("LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput")),
    ("SVMOutput", "margin=2", ROWS, C),
    ("MakeLoss", "grad_scale=2", ROWS),
    ("softmax", "axis=0 temperature=2 dtype=float64", ROWS),
    ("log_softmax", "temperature=None", ROWS),
    ("Crop", "num_args=1 h_w=(2,2) center_crop=True", X),
    ("Crop", "num_args=2 offset=(1,2)", X, (2, 1, 2, 3)),
    ("SliceChannel", "num_outputs=2", (2, 4)),
    ("split", "num_outputs=3 axis=-2 squeeze_axis=1", ROWS),
    ("UpSampling", "num_args=1 scale=2 sample_type=nearest", (1, 2, 2, 2)),
    ("UpSampling", "num_args=2 scale=2 sample_type=nearest", (1, 1, 1, 2), (1, 2, 2, 4)),
    ("UpSampling", "num_args=2 scale=2 sample_type=nearest multi_input_mode=sum",
     (1, 2, 1, 2), (1, 2, 2, 4)),
    ("UpSampling", "num_args=1 scale=2 sample_type=bilinear num_filter=2",
     (1, 2, 2, 2), (2, 1, 4, 4)),
    ("UpSampling", "num_args=2 scale=3 sample_type=bilinear num_filter=1",
     (1, 1, 2, 2), (1, 1, 5, 5)),
    *(("Pad", f"mode={mode} pad_width=(0,0,0,0,1,2,2,0) constant_value=3", (1, 1, 3, 3))
      for mode in ("constant", "edge", "reflect")),
    *((ADAPTIVE, size, (1, 2, 5, 6))
      for size in ("", "output_size=3", "output_size=(1,2)", "output_size=(7,4)")),
    *((RESIZE, size, (1, 1, 3, 4)) for size in (
        "height=5 width=7", "height=2 width=1", "height=5 width=3 align_corners=False",
        "height=1 width=9 align_corners=False", "scale_height=1.7 scale_width=0.5",
        "mode=odd_scale scale_height=2 scale_width=2", "mode=to_even_down", "mode=to_even_up",
        "mode=to_odd_down", "mode=to_odd_up")),
    (RESIZE, "mode=like", (1, 1, 3, 4), (1, 2, 4, 6)),
    *((name, "", ROWS) for name in
      ("_copy", "BlockGrad", "flatten", "softsign", "hard_sigmoid", "zeros_like", "ones_like")),
    ("hard_sigmoid", "alpha=0.5 beta=0.25", ROWS),
    *(("Cast", f"dtype={dtype}", [-2.7, 0.1, 3.9]) for dtype in ("int32", "float16", "float64")),
    ("amp_multicast", "num_outputs=2", C, C),
    *(("Reshape", shape, SMALL) for shape in (
        "shape=(0,-3,-2)", "shape=(-1,0) reverse=1", "shape=-1", "target_shape=(2,0)",
        "target_shape=(9,0,2) keep_highest=True", "shape=(0,-1) target_shape=(0,0)")),
    ("reshape_like", "", SMALL, (6, 4)),
    ("reshape_like", "lhs_begin=1 lhs_end=-1 rhs_begin=0 rhs_end=1", SMALL, (6, 4)),
    ("expand_dims", "axis=-1", ROWS),
    ("squeeze", "axis=None", (1, 1)),
    ("squeeze", "axis=(0,-1)", (1, 3, 1, 1)),
    ("SwapAxis", "dim1=1 dim2=3", SMALL),
    ("transpose", "axes=()", SMALL),
    ("stack", "axis=-1 num_args=2", C, C),
    ("concat", "num_args=2", ROWS, (3, 1)),
    ("depth_to_space", "block_size=2", (1, 8, 1, 2)),
    ("space_to_depth", "block_size=2", (1, 2, 2, 4)),
    ("slice", "begin=(None,1,-3) end=(1,None,99)", X),
    ("crop", "begin=(None,3) end=(None,0) step=(2,-1)", ROWS),
    ("slice_axis", "axis=1 begin=1 end=None", ROWS),
    ("slice_like", "axes=(2,3)", X, (1, 1, 2, 2)),
    ("slice_like", "", ROWS, (2, 2)),
    ("flip", "axis=1", ROWS),
    ("repeat", "repeats=2 axis=-1", ROWS),
    ("repeat", "repeats=2", (2, 2)),
    ("tile", "reps=(2,1,2)", (2, 2)),
    ("tile", "reps=2", (2, 2)),
    ("broadcast_axis", "axis=(0,2) size=(2,3)", (1, 2, 1)),
    ("broadcast_to", "shape=(2,0)", (1, 3)),
    ("broadcast_like", "", (1, 4), ROWS),
    ("broadcast_like", "lhs_axes=(0,) rhs_axes=(1,)", (1, 2), ROWS),
    ("take", "axis=1 mode=wrap", ROWS, [[5, -1], [0, 2]]),
    *((name, "", ROWS) for name in ("sum", "mean", "prod", "max", "min", "norm", "argmax")),
    ("sum_axis", "axis=() exclude=True", ROWS),
    ("mean", "axis=0 exclude=1 keepdims=1", SMALL),
    ("max_axis", "axis=0", C),
    ("norm", "ord=1 axis=1 out_dtype=None", ROWS),
    ("argmax", "axis=1", ROWS),
    ("dot", "", C, C),
    ("dot", "transpose_a=True forward_stype=None", ROWS, ROWS),
    *((name, "", POSITIVE, (2, 3)) for name in (
        "_Plus", "_plus", "_Minus", "_sub", "_Mul", "_Div", "_Maximum", "_minimum", "_Power")),
    *((f"broadcast_{name}", "", POSITIVE, (1, 3))
      for name in ("plus", "minus", "maximum", "minimum", "power")),
    ("ElementWiseSum", "num_args=3", C, C, C),
    *((f"_{name}Scalar", "scalar=1.5", POSITIVE) for name in (
        "Plus", "Minus", "RMinus", "Mul", "Div", "RDiv", "Maximum", "Minimum", "Power", "RPower")),
    ("_power_scalar", "scalar=2 is_int=True", C),
    ("clip", "a_min=0 a_max=inf", ROWS),
    (RESIZE, "scale_width=2 height=2 width=3", (1, 1, 3, 4)),
    ("broadcast_like", "lhs_axes=(0,)", (1, 4), ROWS),
    ("softmax", "dtype=float16", [1000.2, 1000.9, 999.6]),
    *(("amp_multicast", f"num_outputs=3 cast_narrow={narrow}", "float16 1 2", C, WHOLE)
      for narrow in (False, True)),
    ("amp_cast", "dtype=float16", "int32 4097"),
    ("amp_cast", "dtype=float16", C),
    *((f"_{name}_scalar", "scalar=2.7", WHOLE) for name in (
        "plus", "rminus", "mul", "div", "rdiv", "maximum", "power")),
    ("_div_scalar", "scalar=2.5 is_int=False", WHOLE),
    *((name, "", WHOLE, "int32 2 2 3") for name in ("_Div", "broadcast_div", "_Power", "_Mul")),
    *((name, "", "int64 7 3 5") for name in ("sqrt", "log", "negative", "mean", "argmax")),
    ("clip", "a_min=-1.5 a_max=5.5", WHOLE),
    *((f"broadcast_{name}", "", TIES, [[1], [0], [-1.5]]) for name in BINARY),
    *((f"_{name}", "", "int32 1 0 -7 4 0", "int32 1 2 3 0 0") for name in BINARY),
    *((f"_{name.title()}", "", TIES, OTHERS) for name in BINARY),
    *((f"_{name}_scalar", "scalar=0.1", [0.1, 0, -0.25, 3.03]) for name in (*BINARY, "rmod")),
    *((f"_{name.title().replace('_', '')}Scalar", "scalar=0", TIES) for name in BINARY),
    ("_RModScalar", "scalar=-5", TIES),
    *((f"_{name}_scalar", f"scalar=5.5 {is_int}", WHOLE)
      for name in ("equal", "greater_equal", "lesser", "mod")
      for is_int in ("", "is_int=True", "is_int=False")),
    ("_greater_scalar", "scalar=1", "float64 0.5 1.5"),
    ("logical_not", "", TIES),
    ("logical_not", "", "int32 0 3"),
    ("where", "", TIES, ROWS, ROWS),
    ("where", "", "int32 0 -2", (2, 2, 2), (2, 2, 2)),
    *(("smooth_l1", scalar, TIES) for scalar in ("", "scalar=0.7", "scalar=3")),
    *(("topk", f"k=2 ret_typ={kind} {more}", TIES)
      for kind in ("value", "indices", "mask", "both")
      for more in ("", "axis=0 is_ascend=1 dtype=int32", "axis=None")),
    *(("topk", text, (2, 3, 2)) for text in ("", "k=0 axis=1", "k=-1 axis=-3 ret_typ=both")),
    ("topk", "k=3 ret_typ=both", (2, 50)),
    ("topk", "k=2 ret_typ=both", WHOLE),
    *((name, text, TIES) for name in ("sort", "argsort")
      for text in ("", "axis=0 is_ascend=False", "axis=None")),
    ("argsort", "dtype=int32", WHOLE),
    *(("argmin", text, TIES) for text in ("", "axis=1", "axis=-2 keepdims=1", "keepdims=1")),
    *(("pick", text, ROWS, [1.7, -2, 9]) for text in ("", "axis=1 mode=wrap", "keepdims=True")),
    ("pick", "axis=0 keepdims=True", ROWS, [[0, 2, 1, 1]]),
    ("pick", "axis=1", (2, 3, 2), [[0, 2], [1, 1]]),
    ("choose_element_0index", "", ROWS, [0, 3, 1]),
    ("batch_take", "", ROWS, "int32 1 -1 9"),
    ("gather_nd", "", (2, 3, 2), [[1, 0, -1], [2, 0.5, -3]]),
    ("gather_nd", "", ROWS, [[[2, 0], [1, 1]]]),
    ("one_hot", "depth=3", [[0, 2.5], [-1, 3]]),
    ("one_hot", "depth=8 on_value=2.5 off_value=-1 dtype=int32", WHOLE),
    ("topk", "k=3 ret_typ=both is_ascend=True", (2, 600)),
    ("argmax_channel", "", TIES),
    ("scatter_nd", "shape=(3,2,2)", (2, 2), [[2, 0], [1, 1]]),
    *((name, "", HALVES) for name in ("round", "rint", "fix", "degrees", "radians", "rcbrt")),
    ("round", "", WHOLE),
    ("_contrib_gradientmultiplier", "scalar=-1", ROWS),
    *(rnn(mode, 1, 1) for mode in GATES),
    *(rnn(mode, 2, 2, "state_outputs=True p=0.5") for mode in GATES),
    rnn("gru", 3, 1, "state_outputs=1 projection_size=None lstm_state_clip_min=None "
        "lstm_state_clip_max=None lstm_state_clip_nan=False use_sequence_length=False"),
    *(rnn("lstm", n, n, "state_outputs=True projection_size=2", size=2) for n in (1, 2)),
    ("_rnn_param_concat", "dim=0 num_args=2", C, (2,)),
    *((f"Sequence{name}", "", STEPS) for name in ("Mask", "Last", "Reverse")),
    *((f"Sequence{name}", USE, STEPS, lengths) for name in ("Mask", "Last", "Reverse")
      for lengths in ([2.7, 3], "int32 1 2")),
    *((f"Sequence{name}", f"{USE} axis=1", ROWS, [4, 1, 2]) for name in ("Mask", "Last")),
    ("SequenceLast", "axis=1", STEPS),
    ("SequenceMask", f"{USE} value=-1e8", STEPS, [0, 9]),
    ("SequenceReverse", USE, STEPS, [0, 2]),
    ("softmax", "use_length=True", ROWS, "int32 0 2 4"),
    ("softmax", "use_length=1 axis=1 temperature=2", (3, 2), "int64 1 2 0"),
    ("softmax", "use_length=True axis=0", ROWS, "int32 3 1 2 0"),
    ("softmin", "axis=0 temperature=2", ROWS),
    ("_contrib_div_sqrt_dim", "", ROWS),
    ("_linalg_gemm2", "transpose_a=True alpha=0.5", ROWS, (3, 2)),
    ("linalg_gemm2", "transpose_b=True", SMALL, (1, 2, 2, 4)),
    ("_linalg_gemm2", "axis=0", (3, 2, 4), (4, 2, 1)),
    ("_linalg_gemm", "alpha=2 beta=-1 transpose_b=1", ROWS, (2, 4), (3, 2)),
    (f"{INTERLEAVED}_selfatt_qk", "heads=2", (3, 2, 12)),
    (f"{INTERLEAVED}_selfatt_valatt", "heads=2", (3, 2, 12), (4, 3, 3)),
    (f"{INTERLEAVED}_encdec_qk", "heads=2", (1, 2, 4), (3, 2, 8)),
    (f"{INTERLEAVED}_encdec_valatt", "heads=2", (3, 2, 8), (4, 1, 3)),
    *(("_contrib_arange_like", text, ROWS)
      for text in ("", "start=1 step=0.5 repeat=2", "axis=-1 start=-2 repeat=3")),
    ("_contrib_arange_like", "start=1.5 step=2.5 axis=0", WHOLE),
    *((name, "", STEPS) for name in ("shape_array", "size_array")),
    ("_split_v2", "indices=(0,1,3) axis=1", ROWS),
    ("_split_v2", "indices=() sections=3 axis=0 squeeze_axis=True", ROWS),
    *(("_np_cumsum", text, TIES) for text in ("", "axis=1", "axis=0 dtype=int32")),
    *((name, "axis=1", [[1, np.nan, 3], [np.nan] * 3]) for name in ("nansum", "nanprod")),
    *(("moments", text, STEPS) for text in ("axes=(0,2)", "axes=(1,) keepdims=True")),
    ("GroupNorm", "num_groups=2 output_mean_var=True", (2, 4, 3), (2,), (2,)),
    ("_image_to_tensor", "", (2, 2, 3)),
    ("_image_normalize", "mean=(1,2,3) std=(2,)", (1, 3, 2, 2)),
]  # fmt: skip


def inputs_of(given):
    random = np.random.RandomState(0)

    def array(each):
        if isinstance(each, str):
            return np.array(each.split()[1:]).astype(each.split()[0])
        return np.float32(random.randn(*each) if isinstance(each, tuple) else each)

    return list(map(array, given))


def attributes_of(text):
    return dict(pair.split("=") for pair in text.split())


def key_of(op, text, *given):
    return " ".join([op, text, *(str(each).replace(" ", "") for each in given)])


def record(op, text, *given):
    import mxnet as mx

    names = [f"x{position}" for position in range(len(given))]
    nodes = [{"op": "null", "name": name, "inputs": []} for name in names]
    reads = [[position, 0, 0] for position in range(len(given))]
    nodes.append({"op": op, "name": "node", "attrs": attributes_of(text), "inputs": reads})
    graph = {"nodes": nodes, "arg_nodes": [*range(len(given))], "heads": [[len(given), 0, 0]]}
    graph["attrs"] = {"mxnet_version": ["int", 10901]}
    symbol = mx.sym.load_json(json.dumps(graph)).get_internals()
    symbol = mx.sym.Group([each for each in symbol if each.name == "node"])
    values = [mx.nd.array(each, dtype=each.dtype) for each in inputs_of(given)]
    arrays = dict(zip(names, values, strict=True))
    results = [
        each.asnumpy() for each in symbol.bind(mx.cpu(), arrays, aux_states=arrays).forward()
    ]
    return [
        [str(each.dtype), each.shape, [float(f"{value:.6g}") for value in each.flat]]
        for each in results
    ]


if __name__ == "__main__":
    rows = (f"{json.dumps(key_of(*case))}: {json.dumps(record(*case))}" for case in CASES)
    Path(__file__).with_name("nodes.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
