"""Compiling a kernel to an object file."""

import weakref
from functools import cache
from typing import Any

from llvmlite import binding, ir

from opswitch.kernels.llvm.driver.codegen import calls, statements
from opswitch.kernels.llvm.ir.tasks import Worker, define_entry
from opswitch.kernels.llvm.jit.library import compiling, llvm
from opswitch.kernels.llvm.jit.variant import Calls, Compilable, Driver, Routine, Tile, Variant
from opswitch.kernels.llvm.loops.codegen.passes import Passes
from opswitch.kernels.llvm.matmul.codegen import tiles
from opswitch.kernels.llvm.matmul.codegen.attention import Attention
from opswitch.kernels.llvm.matmul.codegen.blocks import Layer
from opswitch.kernels.llvm.matmul.codegen.patches import Depthwise
from opswitch.kernels.llvm.matmul.codegen.staging import Staged
from opswitch.kernels.llvm.matmul.codegen.winograd import Winograd
from opswitch.kernels.llvm.segments.codegen import Segments
from opswitch.kernels.llvm.sparse import codegen

# A kernel may be dropped on any thread at any time, so the next `load` frees its code.
_retired: list[Any] = []


class _Lease:
    """An engine's code lives for as long as this does."""

    def __init__(self, engine: Any) -> None:
        weakref.finalize(self, _retired.append, engine).atexit = False


def host_cpu() -> tuple[str, str]:
    """Its name and its features."""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    limited = llvm().model
    model, *features = (limited,) if limited else host_cpu()
    if llvm().register_bytes > 16:
        # These instructions gain nothing on AMD, and recent microcode slows them on Intel.
        features += ["+prefer-no-gather", "+prefer-no-scatter"]
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(model, ",".join(features), 2, "pic", "small", jit=True)


# It keeps LLVM's tables for the CPU, which take long to make.
_compiler = cache(_target_machine)


def _emitter(variant: Variant) -> type[Passes | Attention | Layer]:
    if variant.patch:
        return Depthwise if variant.patch.reads else Winograd
    if variant.data:
        return Staged
    return Passes if variant.tile is None else Attention if variant.walks else Layer


def generate(variant: Compilable) -> Any:
    """A module of llvmlite's IR."""
    if isinstance(variant, Tile):
        return tiles.generate(variant)
    if isinstance(variant, Calls):
        return calls.generate()
    if isinstance(variant, Driver):
        return statements.generate(variant)
    worker = Worker(module := ir.Module("kernel"), variant)
    if isinstance(variant, Routine) and variant.name == "segments":
        Segments(worker, variant).emit()
    elif isinstance(variant, Routine):
        codegen.emit(worker, variant)
    else:
        _emitter(variant)(worker, variant).emit()
    worker.b.ret_void()
    define_entry(worker.b.function)
    return module


def _translate(variant: Compilable, emit: Any) -> Any:
    """`emit` of the optimised module. A context of its own frees its types and constants."""
    module = generate(variant)
    module.triple, module.data_layout = _compiler().triple, str(_compiler().target_data)
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(module), context) as parsed,
        binding.create_pipeline_tuning_options(2) as options,
    ):
        parsed.verify()
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        with (
            binding.create_pass_builder(_compiler(), options) as builder,
            builder.getModulePassManager()
            if isinstance(variant, Driver)
            else _few_passes() as passes,
        ):
            passes.run(parsed, builder)
        return emit(parsed)


def _few_passes() -> Any:
    """A kernel is vectorised and hoisted already, so the usual pipeline would only take time."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    return passes


def object_code(variant: Compilable) -> bytes:
    with compiling:
        return bytes(_translate(variant, _compiler().emit_object))


def load(code: bytes, entry: str) -> tuple[int, object]:
    """As `linker.load`, for the code that it cannot load."""
    while _retired:
        _retired.pop().close()
    binding.check_jit_execution()
    # An engine frees its code only as a whole, so each kernel gets one.
    with binding.parse_assembly("") as empty:
        # LLVM's own memory manager maps constants apart, and aborts if they land 2 GiB away.
        engine = binding.create_mcjit_compiler(empty, _target_machine(), use_lmm=True)
        engine.remove_module(empty)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(entry), _Lease(engine)


def listing(variant: Compilable, assembled: bool) -> str:
    with compiling:
        return str(_translate(variant, _compiler().emit_assembly if assembled else str))
