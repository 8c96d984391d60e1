def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests unless `-m` names them. Any `-m` would replace one in addopts."""
    if "slow" not in config.getoption("markexpr"):
        slow = {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
