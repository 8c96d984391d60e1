"""The part of oneDNN's C interface that we use. A test compiles it against the real headers."""

from enum import IntEnum

TYPES = """
typedef int64_t dnnl_dim_t;
typedef struct dnnl_engine *dnnl_engine_t;
typedef struct dnnl_stream *dnnl_stream_t;
typedef struct dnnl_memory *dnnl_memory_t;
typedef struct dnnl_memory_desc *dnnl_memory_desc_t;
typedef struct dnnl_primitive *dnnl_primitive_t;
typedef struct dnnl_primitive_desc *dnnl_primitive_desc_t;
typedef struct dnnl_primitive_attr *dnnl_primitive_attr_t;
typedef struct dnnl_post_ops *dnnl_post_ops_t;
typedef struct { int arg; dnnl_memory_t memory; } dnnl_exec_arg_t;
typedef struct {
    int major; int minor; int patch; const char *hash; unsigned cpu_runtime; unsigned gpu_runtime;
} dnnl_version_t;
"""

# Enums are passed as `int`. These stand for the parameters that most functions repeat.
_SHORTHAND = {
    "NEW": "dnnl_primitive_desc_t *, dnnl_engine_t",
    "MD": "const struct dnnl_memory_desc *",
    "PD": "const struct dnnl_primitive_desc *",
    "ATTR": "const struct dnnl_primitive_attr *",
    "DIMS": "const dnnl_dim_t *",
}

FUNCTIONS = """
const dnnl_version_t *dnnl_version(void);
int dnnl_get_effective_cpu_isa(void);
int dnnl_set_primitive_cache_capacity(int);
int dnnl_engine_create(dnnl_engine_t *, int, size_t);
int dnnl_stream_create(dnnl_stream_t *, dnnl_engine_t, unsigned);
int dnnl_stream_destroy(dnnl_stream_t);

int dnnl_memory_desc_create_with_strides(dnnl_memory_desc_t *, int, {DIMS}, int, {DIMS});
int dnnl_memory_desc_create_with_tag(dnnl_memory_desc_t *, int, {DIMS}, int, int);
int dnnl_memory_desc_create_submemory(dnnl_memory_desc_t *, {MD}, {DIMS}, {DIMS});
int dnnl_memory_desc_clone(dnnl_memory_desc_t *, {MD});
int dnnl_memory_desc_equal({MD}, {MD});
size_t dnnl_memory_desc_get_size({MD});
int dnnl_memory_desc_destroy(dnnl_memory_desc_t);
int dnnl_memory_create(dnnl_memory_t *, {MD}, dnnl_engine_t, void *);
int dnnl_memory_set_data_handle(dnnl_memory_t, void *);
int dnnl_memory_destroy(dnnl_memory_t);

int dnnl_primitive_attr_create(dnnl_primitive_attr_t *);
int dnnl_primitive_attr_set_scratchpad_mode(dnnl_primitive_attr_t, int);
int dnnl_primitive_attr_set_fpmath_mode(dnnl_primitive_attr_t, int);
int dnnl_primitive_attr_set_scales_mask(dnnl_primitive_attr_t, int, int);
int dnnl_primitive_attr_set_post_ops(dnnl_primitive_attr_t, const struct dnnl_post_ops *);
int dnnl_primitive_attr_destroy(dnnl_primitive_attr_t);
int dnnl_post_ops_create(dnnl_post_ops_t *);
int dnnl_post_ops_append_sum(dnnl_post_ops_t, float, int32_t, int);
int dnnl_post_ops_append_eltwise(dnnl_post_ops_t, int, float, float);
int dnnl_post_ops_append_binary(dnnl_post_ops_t, int, {MD});
int dnnl_post_ops_append_prelu(dnnl_post_ops_t, int);
int dnnl_post_ops_destroy(dnnl_post_ops_t);

int dnnl_primitive_desc_next_impl(dnnl_primitive_desc_t);
int dnnl_primitive_desc_query({PD}, int, int, void *);
{MD} dnnl_primitive_desc_query_md({PD}, int, int);
int dnnl_primitive_desc_destroy(dnnl_primitive_desc_t);
int dnnl_primitive_create(dnnl_primitive_t *, {PD});
int dnnl_primitive_execute(
    const struct dnnl_primitive *, dnnl_stream_t, int, const dnnl_exec_arg_t *);
int dnnl_primitive_destroy(dnnl_primitive_t);

int dnnl_reorder_primitive_desc_create(
    dnnl_primitive_desc_t *, {MD}, dnnl_engine_t, {MD}, dnnl_engine_t, {ATTR});
int dnnl_concat_primitive_desc_create({NEW}, {MD}, int, int, {MD} const *, {ATTR});
int dnnl_binary_primitive_desc_create({NEW}, int, {MD}, {MD}, {MD}, {ATTR});
int dnnl_matmul_primitive_desc_create({NEW}, {MD}, {MD}, {MD}, {MD}, {ATTR});
int dnnl_reduction_primitive_desc_create({NEW}, int, {MD}, {MD}, float, float, {ATTR});

int dnnl_batch_normalization_forward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, float, unsigned, {ATTR});
int dnnl_convolution_forward_primitive_desc_create(
    {NEW}, int, int, {MD}, {MD}, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {ATTR});
int dnnl_deconvolution_forward_primitive_desc_create(
    {NEW}, int, int, {MD}, {MD}, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {ATTR});
int dnnl_eltwise_forward_primitive_desc_create({NEW}, int, int, {MD}, {MD}, float, float, {ATTR});
int dnnl_inner_product_forward_primitive_desc_create({NEW}, int, {MD}, {MD}, {MD}, {MD}, {ATTR});
int dnnl_lrn_forward_primitive_desc_create(
    {NEW}, int, int, {MD}, {MD}, dnnl_dim_t, float, float, float, {ATTR});
int dnnl_pooling_forward_primitive_desc_create(
    {NEW}, int, int, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {ATTR});
int dnnl_prelu_forward_primitive_desc_create({NEW}, int, {MD}, {MD}, {MD}, {ATTR});
int dnnl_softmax_forward_primitive_desc_create({NEW}, int, int, {MD}, {MD}, int, {ATTR});
int dnnl_layer_normalization_forward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, float, unsigned, {ATTR});

int dnnl_batch_normalization_backward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, float, unsigned, {PD}, {ATTR});
int dnnl_convolution_backward_data_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {PD}, {ATTR});
int dnnl_convolution_backward_weights_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {PD}, {ATTR});
int dnnl_eltwise_backward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, float, float, {PD}, {ATTR});
int dnnl_lrn_backward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {MD}, dnnl_dim_t, float, float, float, {PD}, {ATTR});
int dnnl_pooling_backward_primitive_desc_create(
    {NEW}, int, {MD}, {MD}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {DIMS}, {PD}, {ATTR});
int dnnl_softmax_backward_primitive_desc_create({NEW}, int, {MD}, {MD}, {MD}, int, {PD}, {ATTR});
""".format(**_SHORTHAND)


class C(IntEnum):
    """Enum values, each `dnnl_` plus its name in the headers."""

    success = 0
    out_of_memory = 1
    invalid_arguments = 2
    unimplemented = 3
    last_impl_reached = 4

    cpu = 1
    stream_in_order = 1
    scratchpad_mode_user = 1
    fpmath_mode_strict = 0
    format_tag_any = 1

    data_type_undef = 0
    f32 = 3
    s32 = 4
    s8 = 5
    u8 = 6

    forward_training = 64
    forward_inference = 96
    backward = 128

    convolution_direct = 1
    deconvolution_direct = 10
    eltwise_relu = 32
    eltwise_tanh = 33
    eltwise_elu = 34
    eltwise_square = 35
    eltwise_abs = 36
    eltwise_linear = 38
    eltwise_soft_relu = 39
    eltwise_logistic = 41
    eltwise_exp = 42
    eltwise_clip = 46
    eltwise_gelu_erf = 49
    eltwise_relu_use_dst_for_bwd = 256
    eltwise_tanh_use_dst_for_bwd = 257
    eltwise_logistic_use_dst_for_bwd = 260
    pooling_max = 511
    pooling_avg_include_padding = 767
    pooling_avg_exclude_padding = 1023
    lrn_across_channels = 2815
    binary_add = 131056
    binary_mul = 131057
    binary_max = 131058
    reduction_max = 196594
    reduction_min = 196595
    reduction_sum = 196596
    reduction_mul = 196597
    reduction_mean = 196598
    softmax_accurate = 196608
    softmax_log = 196609

    use_global_stats = 1
    use_scale = 2
    use_shift = 4

    query_impl_info_str = 8
    query_exec_arg_md = 255


class Arg(IntEnum):
    """The roles of a primitive's arguments, each `DNNL_ARG_` plus its name in the headers."""

    SRC = 1
    SRC_1 = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    MEAN = 49
    VARIANCE = 50
    SCALE = 51
    SHIFT = 52
    WORKSPACE = 64
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_SCALE = 255
    DIFF_SHIFT = 256
    MULTIPLE_SRC = 1024
    ATTR_SCALES = 4096
    ATTR_MULTIPLE_POST_OP_BASE = 32768


class Runtime(IntEnum):
    """Threading runtimes, each `DNNL_RUNTIME_` plus its name in the headers."""

    SEQ = 1
    OMP = 2
    TBB = 4
    SYCL = 512
