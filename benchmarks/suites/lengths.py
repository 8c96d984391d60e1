"""Models whose lengths change with every call: decoders in a new process, and a threaded server."""

import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import opswitch as osw
from benchmarks import exports, restarts
from benchmarks.engines import PEER, Engine, Feed, onnx_runtime, peak_memory, tokens
from benchmarks.timing import Figure, Result, against_fastest, race, seconds_each
from examples import embeddings

TOKENS = 270
RANDOM = np.random.default_rng(0)
GENERATING = """
import numpy as np

def generated(engine):
    number, past, found = 464, [np.zeros((1, {heads}, 0, 64), np.float32)] * len({cache}), []
    for place in range({tokens}):
        feed = dict(zip({cache}, past), token=np.array([[number]]), place=np.array([[place]]))
        logits, *past = engine(feed)
        found.append(number := int(logits.argmax()))
    return np.array(found)
"""
LOADING = {
    "opswitch": "import opswitch; model = opswitch.load_onnx({!r}); engine = lambda x: model(**x)",
    PEER: "import onnxruntime, functools; "
    "engine = functools.partial(onnxruntime.InferenceSession({!r}).run, None)",
}


def _decoder(title: str, path: Path, cache: list[str], heads: int) -> Iterator[Result | Figure]:
    start = GENERATING.format(heads=heads, cache=cache, tokens=TOKENS)
    works = {who: f"{x.format(str(path))}; generated(engine)" for who, x in LOADING.items()}
    work = f"{title}, {TOKENS} tokens"
    yield against_fastest(
        f"{work} in a new process: import, load and generate",
        restarts.seconds(start, works, rounds=3),
    )
    exec(start, names := {})
    model, generated = osw.load_onnx(path), names["generated"]
    peers = {PEER: partial(generated, onnx_runtime(path))}
    ours = partial(generated, lambda feed: model(**feed))
    yield race(f"{work}, again", ours, peers, tolerance=0, rounds=3)
    yield peak_memory(title, path, [_token(cache, heads, n) for n in (0, 1, 2, 30, TOKENS)])


def _token(cache: list[str], heads: int, length: int) -> Feed:
    past = dict.fromkeys(cache, np.zeros((1, heads, length, exports.DEPTH), np.float32))
    return {"token": np.array([[464]]), "place": np.array([[length]]), **past}


def _sentence(length: int) -> Feed:
    return tokens(RANDOM.integers(1000, 20_000, (1, length)))


def _latencies(engine: Engine, feeds: list[Feed]) -> list[float]:
    """The engine has served three lengths that are not among these."""
    for length in (4, 101, 102):
        engine(_sentence(length))
    time.sleep(0.2)
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda feed: seconds_each(partial(engine, feed), 1), feeds))


def _server() -> Iterator[Result]:
    path = Path(hf_hub_download(embeddings.REPOSITORY, "onnx/model.onnx"))
    rounds: dict[str, list[list[float]]] = {"opswitch": [], PEER: []}
    for _ in range(7):
        model, feeds = osw.load_onnx(path), [*map(_sentence, RANDOM.integers(5, 101, 300))]
        rounds["opswitch"].append(_latencies(lambda feed, model=model: model(**feed), feeds))
        rounds[PEER].append(_latencies(onnx_runtime(path), feeds))
    for name, summary in (
        ("mean", np.mean),
        ("99th percentile", partial(np.percentile, q=99)),
    ):
        work = f"MiniLM from four threads, 300 sentences of 5 to 100 tokens, new lengths: {name}"
        yield against_fastest(work, {who: [*map(summary, x)] for who, x in rounds.items()})


def run() -> Iterator[Result | Figure]:
    yield from _server()
    for title, module, cache, heads in (
        ("distilgpt2", exports.DistilGpt2, exports.CACHE, exports.HEADS),
        ("SmolLM2-135M", exports.SmolLm2, [*exports.SmolLm2.CACHE], 3),
    ):
        with tempfile.TemporaryDirectory() as folder:
            path = exports.export(module(), _token(cache, heads, 5), Path(folder, "m.onnx"), cache)
            yield from _decoder(title, path, cache, heads)
