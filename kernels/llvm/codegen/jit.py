"""Compiling kernels, and keeping their code for as long as something uses it."""

import weakref
from functools import cache, lru_cache
from typing import Any

from cffi import FFI
from llvmlite import binding, ir

from opswitch.kernels.llvm.codegen import sparse, tiles
from opswitch.kernels.llvm.codegen.attention import Attention
from opswitch.kernels.llvm.codegen.passes import Passes
from opswitch.kernels.llvm.codegen.patches import Depthwise
from opswitch.kernels.llvm.codegen.products import Layer
from opswitch.kernels.llvm.codegen.tasks import ENTRY, Worker, define_entry
from opswitch.kernels.llvm.codegen.winograd import Winograd
from opswitch.kernels.llvm.library import compiling, llvm
from opswitch.kernels.llvm.variant import Routine, Tile, Variant

MAX_KERNELS = 256

_ffi: Any = FFI()
_SIGNATURE = _ffi.typeof("int64_t (*)(const char *, const char *, int64_t)")

# A kernel may be dropped on any thread at any time, so the next compilation frees its code.
_retired: list[Any] = []


class Machine:
    """A compiled kernel. `function` can be called for as long as this object lives."""

    def __init__(self, engine: Any) -> None:
        self.address: int = engine.get_function_address(ENTRY)
        self.function = _ffi.cast(_SIGNATURE, self.address)
        weakref.finalize(self, _retired.append, engine).atexit = False


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    model = llvm().model
    features = [] if model else [binding.get_host_cpu_features().flatten()]
    if llvm().register_bytes > 16:
        # These instructions gain nothing on AMD, and recent microcode slows them on Intel.
        features += ["+prefer-no-gather", "+prefer-no-scatter"]
    cpu = model or binding.get_host_cpu_name(), ",".join(features)
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*cpu, 2, "pic", "small", jit=True)


# It keeps LLVM's tables for the CPU, which take long to make.
_compiler = cache(_target_machine)


def _emitter(variant: Variant) -> type[Passes | Attention | Layer]:
    if variant.patch:
        return Depthwise if variant.patch.reads else Winograd
    return Passes if variant.tile is None else Attention if variant.walks else Layer


def generate(variant: Variant | Tile | Routine) -> Any:
    """A module of llvmlite's IR."""
    if isinstance(variant, Tile):
        return tiles.generate(variant)
    worker = Worker(module := ir.Module("kernel"), variant)
    if isinstance(variant, Routine):
        sparse.emit(worker, variant)
    else:
        _emitter(variant)(worker, variant).emit()
    worker.b.ret_void()
    define_entry(worker.b.function)
    return module


def _translate(variant: Variant | Tile | Routine, emit: Any) -> Any:
    """`emit` of the optimised module. A context of its own frees its types and constants."""
    module = generate(variant)
    module.triple, module.data_layout = _compiler().triple, str(_compiler().target_data)
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(module), context) as parsed,
        binding.create_pipeline_tuning_options(2) as options,
        binding.create_pass_builder(_compiler(), options) as pass_builder,
        binding.create_new_module_pass_manager() as passes,
    ):
        parsed.verify()
        # The code is vectorised and hoisted already, so the usual pipeline would only take time.
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.run(parsed, pass_builder)
        return emit(parsed)


@lru_cache(maxsize=MAX_KERNELS)
def compiled(variant: Variant | Tile | Routine) -> Machine:
    with compiling:
        while _retired:
            _retired.pop().close()
        binding.check_jit_execution()
        code = _translate(variant, _compiler().emit_object)
        # An engine frees its code only as a whole, so each kernel gets one.
        with binding.parse_assembly("") as empty:
            # LLVM's own memory manager maps constants apart, and aborts if they land 2 GiB away.
            engine = binding.create_mcjit_compiler(empty, _target_machine(), use_lmm=True)
            engine.remove_module(empty)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return Machine(engine)


def listing(variant: Variant, assembled: bool) -> str:
    with compiling:
        return str(_translate(variant, _compiler().emit_assembly if assembled else str))
