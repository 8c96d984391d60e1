"""Compiling kernels, and keeping their code for as long as something uses it."""

import weakref
from functools import cache, lru_cache
from typing import Any

from cffi import FFI
from llvmlite import binding

from opswitch.kernels.llvm.codegen.passes import generate
from opswitch.kernels.llvm.codegen.tasks import ENTRY
from opswitch.kernels.llvm.library import llvm
from opswitch.kernels.llvm.variant import Variant
from opswitch.runtime import locks

MAX_KERNELS = 256

_ffi: Any = FFI()
_SIGNATURE = _ffi.typeof("int64_t (*)(const char *, const char *, uintptr_t, int)")

# llvmlite has a lock of its own, which a child forked during a compilation would find taken.
_compiling = locks.held_across_forks()
# For the same reason, the code of a dropped kernel waits here for the next compilation to free it.
_retired: list[Any] = []


class Machine:
    """A compiled kernel. `function` can be called for as long as this object lives."""

    def __init__(self, engine: Any) -> None:
        self.function = _ffi.cast(_SIGNATURE, engine.get_function_address(ENTRY))
        weakref.finalize(self, _retired.append, engine).atexit = False


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    model, features = llvm().model, ""
    if model is None:
        model, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(model, features, 2, "pic", "small", jit=True)


# It keeps LLVM's tables for the CPU, which take long to make.
_compiler = cache(_target_machine)


def _translate(variant: Variant, emit: Any) -> Any:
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
def compiled(variant: Variant) -> Machine:
    with _compiling:
        while _retired:
            _retired.pop().close()
        binding.check_jit_execution()
        code = _translate(variant, _compiler().emit_object)
        # An engine frees its code only as a whole, so each kernel gets one.
        with binding.parse_assembly("") as empty:
            engine = binding.create_mcjit_compiler(empty, _target_machine())
            engine.remove_module(empty)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return Machine(engine)


def listing(variant: Variant, assembled: bool) -> str:
    with _compiling:
        return str(_translate(variant, _compiler().emit_assembly if assembled else str))
