"""Describing a oneDNN primitive, and executing it from any number of threads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opswitch.kernels.onednn import retention
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.library import check, create, ffi, onednn
from opswitch.kernels.onednn.memory import MemoryDesc, dims
from opswitch.runtime import locks
from opswitch.runtime.errors import NativeError, Unsupported
from opswitch.runtime.native import NativeCall
from opswitch.runtime.pool import Bytes, scratchpad
from opswitch.storage import Array


class PostOp(NamedTuple):
    """`dnnl_post_ops_append_<kind>(*arguments)`."""

    kind: str
    arguments: tuple[Any, ...]


def eltwise_post_op(algorithm: C, alpha: float = 0.0, beta: float = 0.0) -> PostOp:
    return PostOp("eltwise", (algorithm, alpha, beta))


def post_op_role(position: int, role: Arg = Arg.SRC_1) -> int:
    """The role of an array that the post-op at `position` reads."""
    return Arg.ATTR_MULTIPLE_POST_OP_BASE * (position + 1) | role


def _native(argument: Any) -> Any:
    if isinstance(argument, MemoryDesc | Descriptor):
        return argument.handle
    if isinstance(argument, tuple):
        return dims(argument)
    if isinstance(argument, list):
        return [each.handle for each in argument]
    return ffi.NULL if argument is None else argument


def _attributes(post_ops: Sequence[PostOp], scale_masks: Mapping[Arg, int]) -> Any:
    lib = onednn().lib
    attributes = create("primitive_attr", "primitive_attr_create")
    # The library's own scratchpad belongs to the thread that made the primitive.
    check(lib.dnnl_primitive_attr_set_scratchpad_mode(attributes, C.scratchpad_mode_user), "setup")
    # Otherwise an environment variable could trade float32 for bfloat16.
    check(lib.dnnl_primitive_attr_set_fpmath_mode(attributes, C.fpmath_mode_strict), "setup")
    for role, mask in scale_masks.items():
        check(lib.dnnl_primitive_attr_set_scales_mask(attributes, role, mask), "setting scales")
    if post_ops:
        chain = create("post_ops", "post_ops_create")
        for kind, arguments in post_ops:
            append = getattr(lib, f"dnnl_post_ops_append_{kind}")
            check(append(chain, *map(_native, arguments)), f"appending a {kind} post-op")
        check(lib.dnnl_primitive_attr_set_post_ops(attributes, chain), "setting post-ops")
    return attributes


class Descriptor:
    """`dnnl_<kind>_primitive_desc_create(engine, *arguments, attributes)`, or `Unsupported`.

    A tuple is passed as dims, a list as an array of memory descriptors, and None as NULL.
    """

    def __init__(
        self,
        kind: str,
        *arguments: Any,
        post_ops: Sequence[PostOp] = (),
        scale_masks: Mapping[Arg, int] | None = None,
    ) -> None:
        engine, native = onednn().engine, list(map(_native, arguments))
        native = [native[0], engine, native[1], engine] if kind == "reorder" else [engine, *native]
        attributes = _attributes(post_ops, scale_masks or {})
        self.handle = create("primitive_desc", f"{kind}_primitive_desc_create", *native, attributes)
        if kind == "convolution_forward" and retention.is_past_the_budget(
            self.implementation, arguments, post_ops
        ):
            while retention.is_retained(self.implementation) and self.advance():
                pass

    @property
    def implementation(self) -> str:
        name = ffi.new("const char **")
        query = onednn().lib.dnnl_primitive_desc_query
        check(query(self.handle, C.query_impl_info_str, 0, name), "naming an implementation")
        return str(ffi.string(name[0]), "ascii")

    def advance(self) -> bool:
        """Move to oneDNN's next implementation, if it has another."""
        next_impl = onednn().lib.dnnl_primitive_desc_next_impl
        with locks.native():
            status = next_impl(self.handle)
        if status != C.last_impl_reached:
            check(status, "looking for its next implementation")
        return bool(status == C.success)

    def memory(self, role: int) -> MemoryDesc:
        """The layout in which the primitive takes this argument."""
        found = onednn().lib.dnnl_primitive_desc_query_md(self.handle, C.query_exec_arg_md, role)
        return MemoryDesc(create("memory_desc", "memory_desc_clone", found))


def _check_execution(status: int) -> None:
    check(status, "executing a primitive")


class Frame:
    """The stream and memory objects of one execution. No two threads use a frame at once."""

    def __init__(self, primitive: Any, layouts: Mapping[int, MemoryDesc]) -> None:
        library = onednn()
        stream = create("stream", "stream_create", library.engine, C.stream_in_order)
        self.memories = [
            create("memory", "memory_create", desc.handle, library.engine, ffi.NULL)
            for desc in layouts.values()
        ]
        roles = ffi.new("dnnl_exec_arg_t[]", list(zip(layouts, self.memories, strict=True)))
        #: What `dnnl_primitive_execute` takes. A CPU stream has finished when that returns, on
        #: each runtime that the loader accepts.
        self.arguments = primitive, stream, len(layouts), roles
        self._has_scratchpad = Arg.SCRATCHPAD in layouts
        self._point = library.lib.dnnl_memory_set_data_handle

    def use_scratchpad(self, buffer: Any) -> None:
        if self._has_scratchpad:
            self._point(self.memories[-1], buffer)


class Primitive:
    """An executable primitive. It takes one C-contiguous, aligned array for each of `roles`.

    A role maps to its layout, or to None where the descriptor knows it.
    """

    def __init__(self, descriptor: Descriptor, roles: Mapping[Any, MemoryDesc | None]) -> None:
        self._lib, self.threads = onednn().lib, onednn().threads()
        self._handle = create("primitive", "primitive_create", descriptor.handle)
        self._layouts = {role: desc or descriptor.memory(role) for role, desc in roles.items()}
        self._sizes = [desc.nbytes for desc in self._layouts.values()]
        scratch = descriptor.memory(Arg.SCRATCHPAD)
        self.scratch_bytes = scratch.nbytes
        if scratch.nbytes:
            self._layouts[Arg.SCRATCHPAD] = scratch
        self._idle: list[Frame] = []
        self._needs_alignment = "sse41" in descriptor.implementation

    def __call__(self, *arrays: Array) -> None:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._handle, self._layouts)
        self._point(frame, arrays)
        if self.scratch_bytes:
            scratch = ffi.from_buffer(scratchpad.array(self.scratch_bytes))
            frame.use_scratchpad(scratch)
        with locks.native():
            status = self._lib.dnnl_primitive_execute(*frame.arguments)
        if status:
            _check_execution(status)
        self._idle.append(frame)

    def bound(self, arrays: Sequence[Array]) -> NativeCall:
        frames: list[Frame] = []

        def make(scratch: Bytes) -> list[tuple[Any, ...]]:
            if onednn().threads() != self.threads:
                raise Unsupported("a primitive is right only at the thread count it was made for")
            frames[:] = frames or [Frame(self._handle, self._layouts)]
            self._point(frames[0], arrays)
            frames[0].use_scratchpad(ffi.from_buffer(scratch))
            return [(self._lib.dnnl_primitive_execute, *frames[0].arguments)]

        return NativeCall(make, onednn().threads, _check_execution, self.scratch_bytes)

    def _point(self, frame: Frame, arrays: Sequence[Array]) -> None:
        point, from_buffer = self._lib.dnnl_memory_set_data_handle, ffi.from_buffer
        # SSE's arithmetic instructions fault on an address that 16 does not divide.
        if self._needs_alignment and any(array.ctypes.data % 16 for array in arrays):
            raise Unsupported("its SSE4.1 code needs arrays that are aligned to 16 bytes")
        for memory, array, size in zip(frame.memories, arrays, self._sizes, strict=False):
            # from_buffer has refused gaps. This keeps a short array from native code.
            if array.nbytes < size or point(memory, from_buffer(array)):
                raise NativeError(f"oneDNN needs {size} bytes for an array of {array.nbytes}")
