"""The public names that read and write files."""

from opswitch.formats.mxnet.model import load_mxnet
from opswitch.formats.mxnet.params import load_params
from opswitch.formats.onnx.entry import load_onnx, save_onnx

__all__ = ["load_mxnet", "load_onnx", "load_params", "save_onnx"]
