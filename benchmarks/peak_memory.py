"""Print the most memory, in KiB, that an engine takes to load a model and run some inputs."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    engine, model, feeds = sys.argv[1], sys.argv[2], pickle.load(sys.stdin.buffer)
    if engine == "opswitch":
        import opswitch

        loaded = opswitch.load_onnx(model)
        for feed in feeds:
            loaded(**feed)
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(model)
        for feed in feeds:
            session.run(None, feed)
    # `getrusage` would count the parent's peak too.
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
