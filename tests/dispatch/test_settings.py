import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import opswitch as osw
from opswitch.dispatch.settings import current_flags
from tests.support import run_python


@pytest.fixture
def environment(monkeypatch):
    def apply(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        osw.reload_flags()
        return current_flags()

    return apply


@pytest.mark.parametrize(
    ("variable", "text", "setting", "value"),
    [
        *(("OPSWITCH_ONEDNN", text, "onednn", False) for text in ("0", "False", "OFF", " no ")),
        *(("OPSWITCH_MKL", text, "mkl", True) for text in ("1", "TRUE", "on", "Yes", "")),
        ("MXNET_MKLDNN_ENABLED", "0", "onednn", False),
        ("MXNET_ONEDNN_ENABLED", "0", "onednn", False),
        ("OPSWITCH_FALLBACK", "Error", "fallback", "error"),
        ("MXNET_STORAGE_FALLBACK_LOG_VERBOSE", "0", "fallback", "ignore"),
        ("OPSWITCH_MAX_FALLBACK_BYTES", "1000", "max_fallback_bytes", 1000),
        ("OPSWITCH_PREFER", "mkl", "prefer", "mkl"),
        ("OPSWITCH_CACHE_SIZE", "7", "cache_size", 7),
        ("MXNET_ONEDNN_CACHE_NUM", "8", "cache_size", 8),
        ("MXNET_MKLDNN_CACHE_NUM", "-1", "cache_size", 1024),
        ("MXNET_DISABLE_MKLDNN_FUSE_CONV_BN", "1", "fuse_conv_bn", False),
        ("MXNET_DISABLE_ONEDNN_FUSE_CONV_RELU", "1", "fuse_conv_act", False),
        ("MXNET_DISABLE_MKLDNN_FUSE_CONV_SUM", "yes", "fuse_conv_sum", False),
        ("MXNET_DISABLE_MKLDNN_CONV_OPT", "0", "conv_opt", True),
    ],
)
def test_each_variable_reaches_its_setting(environment, variable, text, setting, value):
    assert getattr(environment(**{variable: text}), setting) == value


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("MXNET_MKLDNN_ENABLED", "2"),
        ("OPSWITCH_FALLBACK", "loud"),
        ("OPSWITCH_MAX_FALLBACK_BYTES", "-1"),
        ("OPSWITCH_CACHE_SIZE", "many"),
        ("OPSWITCH_PREFER", "mlk"),
    ],
)
def test_a_value_that_is_not_understood_names_its_variable(environment, variable, text):
    before = current_flags()
    with pytest.raises(osw.OpswitchError, match=f"{variable}.*{text}"):
        environment(**{variable: text})
    assert current_flags() is before


def test_the_environment_is_read_at_import():
    failed = run_python("import opswitch", check=False, OPSWITCH_MKL="maybe")
    assert failed.returncode and "OPSWITCH_MKL must be" in failed.stderr


def test_config_wins_over_set_config_over_our_variables_over_mxnets(environment):
    assert not environment(MXNET_MKLDNN_ENABLED="0").onednn
    assert environment(OPSWITCH_ONEDNN="1").onednn
    with osw.config(onednn=True):
        osw.set_config(onednn=False, mkl=False)
        assert current_flags().onednn and not current_flags().mkl
    assert not environment().onednn


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"onednn": "off"}, "onednn must be True or False"),
        ({"fallback": "raise"}, "one of 'warn', 'error', 'ignore'"),
        ({"cache_size": -1}, "0 or more"),
        ({"prefer": "onednm"}, "Did you mean 'onednn'"),
        ({"falback": "error"}, "Did you mean 'fallback'"),
    ],
)
def test_a_wrong_setting_is_refused_and_changes_nothing(changes, message):
    before = current_flags()
    with pytest.raises(osw.OpswitchError, match=message):
        osw.set_config(mkl=False, **changes)
    with pytest.raises(osw.OpswitchError, match=message), osw.config(**changes):
        pass
    assert current_flags() is before


def test_a_new_thread_sees_set_config_but_not_config():
    osw.set_config(fallback="ignore")
    with osw.config(mkl=False), ThreadPoolExecutor(1) as pool:
        flags = pool.submit(current_flags).result()
    assert (flags.fallback, flags.mkl) == ("ignore", True)


def test_each_asyncio_task_keeps_its_own_settings():
    async def task(size):
        with osw.config(cache_size=size):
            await asyncio.sleep(0)
            return current_flags().cache_size

    async def both():
        return await asyncio.gather(task(1), task(2))

    assert asyncio.run(both()) == [1, 2]
