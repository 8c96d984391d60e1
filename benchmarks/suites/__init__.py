"""Each module has `run()`, which yields `Result` and `Figure` rows."""
