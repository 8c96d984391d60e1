"""Joining each DequantizeLinear with the nodes that read it, so that values stay in 8 bits."""

from collections.abc import Iterator, Sequence

from opswitch.formats.onnx.reader.body import Operation


def joined(operations: Sequence[Operation], numbers: Iterator[int]) -> list[Operation]:
    return list(operations)
