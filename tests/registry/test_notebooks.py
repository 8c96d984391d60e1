"""A cell that is run again takes the place of what it registered before."""

import numpy as np
import pytest

import opswitch as osw

OPERATOR = "@osw.operator\ndef scaled(x): return x * {}\n"
GRADIENT = "@scaled.gradient\ndef slope(dy, y, x): return (dy * {},)\n"
KERNEL = "@scaled.fcompute\ndef quick(x): return x * {}\n"


@pytest.fixture(params=[{}, {"__file__": "notebook.py"}], ids=["jupyter", "an editor"])
def names(request):
    return {"__name__": "__main__", "osw": osw, **request.param}


def run(source, names, file=None):
    exec(compile(source, file or f"<cell {hash(source)}>", "exec"), names)


@pytest.mark.parametrize("factor", [2, 3], ids=["the same", "edited"])
def test_the_operator_is_redefined(names, factor):
    run(OPERATOR.format(2), names)
    by_name = osw.compile(lambda x: osw.invoke("scaled", x), fullgraph=True)
    assert by_name(np.ones(1)) == 2
    run(OPERATOR.format(factor), names)
    assert osw.ops.scaled is names["scaled"] and by_name(np.ones(1)) == factor


def test_so_are_its_rules_and_kernels(names):
    run(OPERATOR.format(2), names)
    for factor in (5, 7):
        run(GRADIENT.format(factor), names)
        run(KERNEL.format(factor), names)
        y, pullback = osw.vjp(names["scaled"], np.ones(1))
        assert y == factor and pullback(np.ones(1)) == (factor,)
        assert osw.resolve("scaled", y).kernel == "quick"


def test_two_definitions_in_one_cell_clash(names):
    with pytest.raises(osw.OpswitchError, match="pass replace=True"):
        run(OPERATOR.format(2) + OPERATOR.format(3), names)


@pytest.mark.parametrize("module", ["__main__", "mine"])
def test_a_file_clashes_with_itself_and_with_a_cell(module):
    in_file = {"__name__": module, "__file__": "mine.py", "osw": osw}
    run(OPERATOR.format(2), in_file, "mine.py")
    for names, file in ((in_file, "mine.py"), ({"__name__": "__main__", "osw": osw}, None)):
        with pytest.raises(osw.OpswitchError, match="pass replace=True"):
            run(OPERATOR.format(3), names, file)
