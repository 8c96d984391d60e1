"""Describes the extension module `acme_ops._native`, which is compiled at install time."""

from cffi import FFI

builder = FFI()
builder.cdef("void shrink_floats(const float *x, float *y, size_t count, float level);")
builder.set_source(
    "acme_ops._native",
    """
    static void shrink_floats(const float *x, float *y, size_t count, float level) {
        for (size_t i = 0; i < count; i++) {
            /* NaN fails both comparisons, and so reaches the result. */
            float raised = x[i] < -level ? -level : x[i];
            y[i] = x[i] - (raised > level ? level : raised);
        }
    }
    """,
    extra_compile_args=["-O3"],
)
