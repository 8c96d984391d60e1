"""`quantize`: calibrating a model on sample data, and rewriting its graph into int8."""
