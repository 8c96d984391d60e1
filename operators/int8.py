"""Operators on 8-bit integers, which quantization makes."""

__all__: list[str] = []
