"""Embed sentences with MiniLM from its ONNX file, and find the nearest of each.

python -m examples.embeddings ["a sentence" ...]

It downloads Xenova/all-MiniLM-L6-v2 from Hugging Face, and needs the `demo` extra.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import opswitch as osw
from opswitch import Tensor

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = (
    "The cat sleeps on the warm windowsill.",
    "Interest rates rose again this quarter.",
    "A kitten is napping in the sun.",
    "The central bank made borrowing dearer.",
)


def embedder() -> Callable[[Sequence[str]], Tensor]:
    """A function from sentences to unit vectors."""
    encoder = osw.load_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()

    # The model and the NumPy code around it become one graph.
    @partial(osw.compile, fullgraph=True)
    def pooled(ids: Tensor, mask: Tensor) -> Tensor:
        states = encoder(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        sums = (states * mask[..., None].astype(np.float32)).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(sentences: Sequence[str]) -> Tensor:
        tokens = tokenizer.encode_batch(
            list(sentences), padding=Padding(), truncation=Truncation(256)
        )
        return pooled(
            np.array([x.ids for x in tokens]), np.array([x.attention_mask for x in tokens])
        )

    return embed


def main(sentences: Sequence[str]) -> None:
    vectors = embedder()(sentences)
    cosines = vectors @ vectors.T - 2 * np.eye(len(sentences))
    for sentence, row in zip(sentences, cosines, strict=True):
        print(f"{sentence}\n    {row.max():.2f}  {sentences[row.argmax()]}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        sys.exit("Give two sentences or more, each in quotes.")
    main(sys.argv[1:] or SENTENCES)
