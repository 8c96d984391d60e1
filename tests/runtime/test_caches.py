from concurrent.futures import ThreadPoolExecutor

import pytest

from opswitch.runtime.caches import Bounded


def test_threads_that_fill_and_read_it_keep_it_within_its_bound():
    cache = Bounded(8)

    def churn(first):
        for key in range(first, first + 5000):
            cache[key % 50] = -(key % 50)
            assert cache.find(key % 7) in (None, -(key % 7))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert len(cache.snapshot()) == cache.currsize == 8


def test_an_interrupt_half_way_through_a_store_leaves_it_usable(monkeypatch):
    cache = Bounded(2)
    cache.update(a=1, b=2)

    def interrupted():
        del cache["a"]
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "popitem", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cache["c"] = 3
    monkeypatch.delattr(cache, "popitem")
    cache.update(d=4, e=5, f=6)
    assert cache.snapshot() == {"e": 5, "f": 6}
