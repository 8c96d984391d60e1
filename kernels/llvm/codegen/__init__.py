"""From a `Variant` to machine code. Only these modules and `math` import llvmlite."""
