import numpy as np
import pytest

import opswitch as osw
from examples import word_vectors


def test_words_of_one_story_come_close_and_nothing_is_densified():
    with osw.config(fallback="error"), osw.record() as calls:
        vectors, losses = word_vectors.train(word_vectors.with_opswitch, epochs=2)
    assert losses[1] < losses[0] - 0.2
    assert {"israeli", "arafat", "yasser", "gaza"} & {*word_vectors.nearest(vectors, "palestinian")}
    updates = {(call.mode, call.backend) for call in calls if call.op == "adam_update"}
    assert updates == {("FComputeEx", "llvm")}


@pytest.mark.peers
def test_it_reaches_pytorchs_loss():
    steps = word_vectors.with_opswitch, word_vectors.with_pytorch
    ours, theirs = (word_vectors.train(each, epochs=2)[1] for each in steps)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
