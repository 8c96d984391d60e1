import numpy as np

import opswitch as osw
from tests.support import one_graph, run_python


def test_a_direct_call_imports_neither_the_tracer_nor_the_file_readers():
    run_python("""
        import sys
        import numpy as np
        import opswitch as osw

        assert osw.invoke("log", osw.ops.elemwise_add(np.ones(2), np.zeros(2))).tolist() == [0, 0]
        assert not {"opswitch.graph.tracing", "opswitch.formats", "optree"} & sys.modules.keys()
        assert osw.value_and_grad(np.sum)(np.ones(2))[1].tolist() == [1, 1]
        assert "opswitch.formats" not in sys.modules
        assert {"compile", "invoke", "load_onnx"} < {*osw.__all__} < {*dir(osw)}
    """)


def test_a_dense_program_imports_no_scipy_and_a_model_only_its_own_reader(tmp_path):
    path = str(tmp_path / "model.onnx")
    osw.save_onnx(one_graph(lambda x: osw.ops.softmax(x @ x.T)), path, np.ones((2, 3), "f4"))
    run_python(f"""
        import sys
        import numpy as np
        import opswitch as osw

        x = np.ones((2, 3), "float32")
        model = osw.compile(lambda x: osw.ops.softmax(np.exp(x) @ x.T))
        assert model(x).tolist() == osw.ops.softmax(x @ x.T).tolist()
        assert osw.load_onnx({path!r})(x).tolist() == model(x).tolist()
        unused = "scipy onnx.reference opswitch.formats.mxnet opswitch.graph.quantization"
        assert not set(unused.split()) & sys.modules.keys()
    """)


def test_scipys_array_api_switch_changes_nothing(tmp_path):
    script = f"""
        import numpy as np
        from scipy import special

        import opswitch as osw
        from opswitch import ops

        def smooth(x):
            return (special.erf(x) * special.expit(x) + special.ndtr(ops.gammaln(x * x + 1))).sum()

        x, path = np.linspace(-2, 2, 64, dtype="float32"), {str(tmp_path / "smooth.onnx")!r}
        with osw.config(prefer="llvm"), osw.record() as ran:
            results = [ops.erf(x), *osw.compile(osw.value_and_grad(smooth))(x)]
        osw.save_onnx(osw.compile(lambda x: special.erf(x) * special.expit(x)), path, x)
        print(results, osw.load_onnx(path)(x), [(each.op, each.backend) for each in ran])
    """
    printed = run_python(script, SCIPY_ARRAY_API="1").stdout
    assert printed == run_python(script).stdout and "('erf', 'llvm')" in printed


def test_numpy_does_the_work_on_a_system_without_posix(tmp_path):
    run_python(f"""
        import os, sys
        import numpy as np, scipy.sparse, scipy.special, onnx, filelock, multiprocessing

        sys.modules.update(resource=None, fcntl=None)
        for name in ("register_at_fork", "fork", "sysconf", "sched_getaffinity", "getuid"):
            delattr(os, name)
        for name in [each for each in vars(os) if each.startswith("RTLD_")]:
            delattr(os, name)

        import opswitch as osw
        from opswitch.cli import main

        x, path = np.full((300, 400), 4, "float32"), {str(tmp_path / "tuned.json")!r}
        assert osw.resolve(osw.ops.fully_connected, x, x).backend not in ("onednn", "mkl")
        root = osw.compile(lambda x: osw.ops.relu(np.sqrt(x) + 1), tune=path)
        assert (root(x) == 3).all() and os.path.exists(path)
        main(["doctor"])
    """)
