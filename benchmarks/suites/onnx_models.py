"""Exported models beside the dedicated engines: at fixed shapes, at changing ones, and in int8."""

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opswitch as osw
from benchmarks import exports
from benchmarks.engines import (
    ENGINES,
    PEER,
    TURNS,
    Engine,
    Feed,
    of_model,
    onnx_runtime,
    peak_memory,
    tokens,
)
from benchmarks.models import TorchResNet50
from benchmarks.timing import (
    Figure,
    Result,
    against_fastest,
    geometric_mean,
    race,
    seconds_each,
)
from examples import embeddings, resnet
from opswitch.kernels.llvm.jit import machine

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RANDOM = np.random.default_rng(0)


def _fixed(title: str, path: Path, feed: Feed) -> Result:
    ours = partial(of_model(osw.load_onnx(path, tune=True)), feed)
    peers = {name: partial(load(path), feed) for name, load in ENGINES.items()}
    return race(f"{title}, tuned", ours, peers, **TURNS)


def _changing(title: str, path: Path, work: Callable[[Engine], object]) -> Iterator[Result]:
    """Each first pass is that of a model that was just loaded, and has every kernel to compile."""
    first: dict[str, list[float]] = {"opswitch": [], PEER: []}
    for _ in range(3):
        machine.compiled.cache_clear()
        engines = of_model(osw.load_onnx(path)), onnx_runtime(path)
        for times, engine in zip(first.values(), engines, strict=True):
            times.append(seconds_each(partial(work, engine), 1))
    yield against_fastest(f"{title}, first pass", first)
    ours, theirs = (partial(work, engine) for engine in engines)
    yield race(f"{title}, again", ours, {PEER: theirs}, tolerance=1e-4, rounds=5)


def _sentences() -> list[Feed]:
    """English that comes with Python: the sentences of its reference manual."""
    tokenizer = Tokenizer.from_file(hf_hub_download(embeddings.REPOSITORY, "tokenizer.json"))
    found = {x for text in topics.values() for x in re.split(r"(?<=\.) ", " ".join(text.split()))}
    plain = sorted(each for each in found if re.fullmatch(r"[A-Z][\w ,;()-]{30,400}\.", each))
    encoded = tokenizer.compile().encode_batch(RANDOM.permutation(plain).tolist())
    return [tokens(np.trim_zeros(np.array(each.ids))[None]) for each in encoded]


def _in_int8(path: Path) -> Iterator[Result | Figure]:
    full, sentences = osw.load_onnx(path), _sentences()
    ours = of_model(osw.quantize(full, sentences[:32]))
    theirs = onnx_runtime(Path(hf_hub_download(embeddings.REPOSITORY, "onnx/model_quantized.onnx")))

    def embedded(engine: Engine) -> np.ndarray:
        means = np.array([engine(feed)[0][0].mean(0) for feed in sentences[32:232]])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    for name, engine in (("opswitch", ours), (PEER, theirs)):
        cosines = (embedded(engine) * embedded(of_model(full))).sum(1)
        if cosines.mean() < 0.98:
            raise SystemExit(f"{name} in int8 is far from float32: the cosine is {cosines.mean()}")
        work = f"MiniLM, int8: cosine to float32 on 200 unseen sentences, {name}"
        yield Figure(work, f"{cosines.mean():.4f} on average, {cosines.min():.4f} at least")
    for length in (16, 128):
        feed = tokens(RANDOM.integers(1000, 20_000, (1, length)))
        peers = {f"{PEER} int8": partial(theirs, feed)}
        yield race(
            f"MiniLM (1, {length}), int8", partial(ours, feed), peers, tolerance=None, **TURNS
        )


def _minilm() -> Iterator[Result | Figure]:
    path = Path(hf_hub_download(embeddings.REPOSITORY, "onnx/model.onnx"))
    mixed = [tokens(RANDOM.integers(1000, 20_000, (1, n))) for n in RANDOM.integers(5, 101, 300)]
    title = "MiniLM, 300 sentences of 5 to 100 tokens"
    yield from _changing(title, path, lambda engine: [engine(x)[0] for x in mixed])
    yield peak_memory(title, path, mixed)
    for shape in ((1, 16), (1, 128), (8, 128), (1, 512)):
        yield _fixed(f"MiniLM {shape}", path, tokens(RANDOM.integers(1000, 20_000, shape)))
    yield from _in_int8(path)


def _token(number: int, place: int, past: Sequence[np.ndarray]) -> Feed:
    cache = dict(zip(exports.CACHE, past, strict=True))
    return {"token": np.array([[number]]), "place": np.array([[place]]), **cache}


def _past(length: int) -> list[np.ndarray]:
    shape = len(exports.CACHE), 1, exports.HEADS, length, exports.DEPTH
    return list(RANDOM.standard_normal(shape, np.float32))


def _generated(engine: Engine) -> list[np.ndarray]:
    """The logits of 64 tokens, each the likeliest after those before it."""
    number, past, found = 464, _past(0), []
    for place in range(64):
        logits, *past = engine(_token(number, place, past))
        number = int(logits.argmax())
        found.append(logits)
    return found


def run() -> Iterator[Result | Figure]:
    yield from _minilm()
    images, token = (
        {"images": RANDOM.standard_normal((1, 3, 224, 224), np.float32)},
        _token(464, 30, _past(30)),
    )
    phonemes = {"input": RANDOM.integers(1, 100, (1, 40)), "input_lengths": np.array([40])}
    with tempfile.TemporaryDirectory() as folder:
        network = TorchResNet50(resnet.download()[0], torch.contiguous_format)
        gpt = exports.export(exports.DistilGpt2(), token, Path(folder, "gpt.onnx"), exports.CACHE)
        models = {
            "ViT": (exports.export(exports.ViT(), images, Path(folder, "vit.onnx")), images),
            "ResNet-50 from ONNX": (
                exports.export(network, images, Path(folder, "r.onnx")),
                images,
            ),
            "distilgpt2, one token after 30": (gpt, token),
            "Piper, 40 phonemes": (
                Path(hf_hub_download(*PIPER)),
                phonemes | {"scales": np.float32([0, 1, 0])},
            ),
        }
        yield from _changing("distilgpt2, 64 tokens with its cache", gpt, _generated)
        rows = [_fixed(title, path, feed) for title, (path, feed) in models.items()]
        yield from (*rows, geometric_mean("Those four, as a geometric mean", rows))
        yield from (peak_memory(title, path, [feed]) for title, (path, feed) in models.items())
