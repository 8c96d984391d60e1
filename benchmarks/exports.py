"""ViT, distilgpt2 and SmolLM2 in PyTorch, on their published weights, for exporting to ONNX."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

HEADS, DEPTH = 12, 64
CACHE = [f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value")]


class _Published(torch.nn.Module):
    def __init__(self, repository: str, prefix: str, eps: float) -> None:
        super().__init__()
        found = load_file(hf_hub_download(repository, "model.safetensors"))
        self.weights = {name.removeprefix(prefix): each for name, each in found.items()}
        self._eps = eps

    def _pair(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, [HEADS * DEPTH], *self._pair(name), self._eps)


def _heads(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(x.shape[0], -1, HEADS, DEPTH).transpose(1, 2)


class ViT(_Published):
    def __init__(self) -> None:
        super().__init__("google/vit-base-patch16-224", "vit.", 1e-12)

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, *self._pair(name))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = functional.conv2d(
            images, *self._pair("embeddings.patch_embeddings.projection"), 16
        )
        x = torch.cat([self.weights["embeddings.cls_token"], patches.flatten(2).transpose(1, 2)], 1)
        x = x + self.weights["embeddings.position_embeddings"]
        for at in (f"encoder.layer.{number}" for number in range(12)):
            y = self._norm(f"{at}.layernorm_before", x)
            parts = (f"{at}.attention.attention.{part}" for part in ("query", "key", "value"))
            y = functional.scaled_dot_product_attention(
                *(_heads(self._linear(p, y)) for p in parts)
            )
            x = x + self._linear(f"{at}.attention.output.dense", y.transpose(1, 2).flatten(2))
            y = self._linear(f"{at}.intermediate.dense", self._norm(f"{at}.layernorm_after", x))
            x = x + self._linear(f"{at}.output.dense", functional.gelu(y))
        return self._linear("classifier", self._norm("layernorm", x)[:, 0])


class DistilGpt2(_Published):
    """One token, with the keys and values of those before it."""

    def __init__(self) -> None:
        super().__init__("distilbert/distilgpt2", "transformer.", 1e-5)

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self._pair(name)
        return x @ weight + bias

    def forward(self, token: torch.Tensor, place: torch.Tensor, *past: torch.Tensor) -> object:
        x, present = self.weights["wte.weight"][token] + self.weights["wpe.weight"][place], []
        for number, at in enumerate(f"h.{number}" for number in range(6)):
            parts = self._linear(f"{at}.attn.c_attn", self._norm(f"{at}.ln_1", x)).chunk(3, -1)
            query, *new = map(_heads, parts)
            present += [torch.cat(pair, 2) for pair in zip(past[2 * number :], new, strict=False)]
            y = functional.scaled_dot_product_attention(query, *present[-2:])
            x = x + self._linear(f"{at}.attn.c_proj", y.transpose(1, 2).flatten(2))
            y = self._linear(f"{at}.mlp.c_fc", self._norm(f"{at}.ln_2", x))
            x = x + self._linear(f"{at}.mlp.c_proj", functional.gelu(y, approximate="tanh"))
        return self._norm("ln_f", x) @ self.weights["wte.weight"].T, *present


class SmolLm2(_Published):
    """The same for 30 layers with rotary places, in which three heads share each key and value."""

    CACHE = tuple(f"past.{layer}.{part}" for layer in range(30) for part in ("key", "value"))

    def __init__(self) -> None:
        super().__init__("HuggingFaceTB/SmolLM2-135M-Instruct", "model.", 1e-5)
        self.weights = {name: each.float() for name, each in self.weights.items()}

    def _linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"])

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self._eps)
        return self.weights[f"{name}.weight"] * (x * scale)

    def forward(self, token: torch.Tensor, place: torch.Tensor, *past: torch.Tensor) -> object:
        angles = (place * 100_000.0 ** -(torch.arange(0, DEPTH, 2) / DEPTH)).repeat(1, 2)

        def turned(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        x, present = self.weights["embed_tokens.weight"][token], []
        for number, at in enumerate(f"layers.{number}" for number in range(30)):
            y = self._norm(f"{at}.input_layernorm", x)
            query, key, value = (
                self._linear(f"{at}.self_attn.{part}_proj", y).reshape(1, -1, 1, DEPTH)
                for part in "qkv"
            )
            pairs = zip(past[2 * number :], (turned(key), value), strict=False)
            present += [torch.cat(pair, 2) for pair in pairs]
            shared = [z[:, :, None].expand(1, 3, 3, -1, DEPTH).flatten(1, 2) for z in present[-2:]]
            y = functional.scaled_dot_product_attention(turned(query), *shared)
            x = x + self._linear(f"{at}.self_attn.o_proj", y.reshape(1, 1, -1))
            y = self._norm(f"{at}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{at}.mlp.{part}_proj", y) for part in ("gate", "up"))
            x = x + self._linear(f"{at}.mlp.down_proj", functional.silu(gate) * up)
        return self._linear("embed_tokens", self._norm("norm", x)), *present


def export(
    module: torch.nn.Module, inputs: Mapping[str, object], path: Path, free: Sequence[str] = ()
) -> Path:
    """The inputs that are named in `free` have a free length along axis 2."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.as_tensor, inputs.values())),
            path,
            input_names=list(inputs),
            dynamic_axes={name: {2: "past"} for name in free},
            dynamo=False,
        )
    return path
