from examples import custom_node


def test_the_node_is_fused_differentiated_and_saved(capsys):
    custom_node.main()
    printed = capsys.readouterr().out
    assert "1 step, 0 on NumPy" in printed and "Snake is a function of standard nodes" in printed
    assert float(printed.split("NumPy: ")[1].split(". ")[0]) < 1e-5
