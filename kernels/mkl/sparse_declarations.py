"""The part of MKL's sparse BLAS that we use. A test compiles it against the real headers.

The forms without `_64` are declared for the LP64 interface layer, and are wrong on any other.
"""

from enum import IntEnum

TYPES = """
typedef struct sparse_matrix *sparse_matrix_t;
struct matrix_descr { unsigned type; unsigned mode; unsigned diag; };
"""

_PER_PRECISION = """
unsigned mkl_sparse_{letter}_create_csr{suffix}(
    sparse_matrix_t *, unsigned, {index}, {index}, {index} *, {index} *, {index} *, {real} *);
unsigned mkl_sparse_{letter}_mm{suffix}(
    unsigned, {real}, sparse_matrix_t, struct matrix_descr, unsigned,
    const {real} *, {index}, {index}, {real}, {real} *, {index});
unsigned mkl_sparse_{letter}_mv{suffix}(
    unsigned, {real}, sparse_matrix_t, struct matrix_descr, const {real} *, {real}, {real} *);
"""

FUNCTIONS = """
int MKL_Set_Interface_Layer(int);
unsigned mkl_sparse_destroy(sparse_matrix_t);
unsigned mkl_sparse_destroy_64(sparse_matrix_t);
""" + "".join(
    _PER_PRECISION.format(letter=letter, real=real, suffix=suffix, index=index)
    for letter, real in (("s", "float"), ("d", "double"))
    for suffix, index in (("", "int"), ("_64", "long long"))
)


class C(IntEnum):
    """Constants, under their names in the headers."""

    MKL_INTERFACE_LP64 = 0
    MKL_INTERFACE_ILP64 = 1
    SPARSE_INDEX_BASE_ZERO = 0
    SPARSE_OPERATION_NON_TRANSPOSE = 10
    SPARSE_MATRIX_TYPE_GENERAL = 20
    SPARSE_FILL_MODE_FULL = 42
    SPARSE_DIAG_NON_UNIT = 50
    SPARSE_LAYOUT_ROW_MAJOR = 101
