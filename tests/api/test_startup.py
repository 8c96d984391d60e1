from tests.support import run_python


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
