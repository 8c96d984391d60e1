"""Neural layers and optimizers written directly in NumPy."""

import contextlib
import logging
import math

import numpy as np
from scipy.special import erf, expit, log_softmax

logger = logging.getLogger(__name__)

DTYPE = np.float32


def glorot(rng, *shape):
    return (rng.standard_normal(shape) * math.sqrt(2 / (shape[0] + shape[-1]))).astype(DTYPE)


class Layer:
    def __init__(self):
        self.params = {}
        self.grads = {}
        self.training = True

    def __call__(self, x):
        self.input = x
        self.output = self.forward(x)
        return self.output


class Dense(Layer):
    def __init__(self, rng, n_in, n_out):
        super().__init__()
        self.params.update(w=glorot(rng, n_in, n_out), b=np.zeros(n_out, DTYPE))

    def forward(self, x):
        return x @ self.params["w"] + self.params["b"]

    def backward(self, grad):
        self.grads["w"] = self.input.T @ grad
        self.grads["b"] = grad.sum(axis=0)
        return grad @ self.params["w"].T


class TanhDense(Dense):
    def forward(self, x):
        return np.tanh(super().forward(x))

    def backward(self, grad):
        return super().backward(grad * (1 - self.output**2))


class Dropout(Layer):
    def __init__(self, rng, rate):
        super().__init__()
        self.rng, self.rate = rng, rate

    def forward(self, x):
        if not self.training:
            return x
        self.mask = (self.rng.random(x.shape) > self.rate).astype(x.dtype) / (1 - self.rate)
        return x * self.mask

    def backward(self, grad):
        return grad * self.mask


class Classifier:
    """A perceptron with dropout, trained by gradient descent with momentum."""

    def __init__(self, n_in, hidden, classes, lr=0.05, seed=0):
        self.rng = np.random.default_rng(seed)
        self.layers = [
            TanhDense(self.rng, n_in, hidden),
            Dropout(self.rng, 0.2),
            Dense(self.rng, hidden, classes),
        ]
        self.lr = lr
        self.velocity = {}
        self.history = []

    @contextlib.contextmanager
    def evaluating(self):
        for layer in self.layers:
            layer.training = False
        try:
            yield
        finally:
            for layer in self.layers:
                layer.training = True

    def batches(self, x, y, size):
        order = self.rng.permutation(len(x))
        for start in range(0, len(x), size):
            chosen = order[start : start + size]
            yield x[chosen], y[chosen]

    def loss(self, x, y):
        for layer in self.layers:
            x = layer(x)
        logp = log_softmax(x, axis=1)
        rows = np.arange(len(y))
        grad = np.exp(logp)
        grad[rows, y] -= 1
        return -logp[rows, y].mean(), grad / len(y)

    def train_epoch(self, x, y, batch_size=64):
        for xb, yb in self.batches(x, y, batch_size):
            loss, grad = self.loss(xb, yb)
            self.history.append(float(loss))
            for layer in reversed(self.layers):
                grad = layer.backward(grad)
            for index, layer in enumerate(self.layers):
                for name, param in layer.params.items():
                    v = 0.9 * self.velocity.get((index, name), 0) - self.lr * layer.grads[name]
                    self.velocity[index, name] = v
                    param += v
        with self.evaluating():
            loss, _ = self.loss(x, y)
        logger.info("step %d: loss %.4f", len(self.history), loss)
        return loss


class AdamW:
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), decay=0.01, max_norm=1.0):
        self.params = params
        self.lr, self.betas, self.decay, self.max_norm = lr, betas, decay, max_norm
        self.m = {name: np.zeros_like(p) for name, p in params.items()}
        self.v = {name: np.zeros_like(p) for name, p in params.items()}
        self.t = 0

    @property
    def rate(self):
        return self.lr * min(1.0, self.t / 2)

    def step(self, grads):
        self.t += 1
        b1, b2 = self.betas
        norm = math.sqrt(sum(np.sum(g**2) for g in grads.values()))
        if norm > self.max_norm:
            grads = {name: g * (self.max_norm / norm) for name, g in grads.items()}
        for name, p in self.params.items():
            self.m[name] = b1 * self.m[name] + (1 - b1) * grads[name]
            self.v[name] = b2 * self.v[name] + (1 - b2) * grads[name] ** 2
            m_hat = self.m[name] / (1 - b1**self.t)
            v_hat = self.v[name] / (1 - b2**self.t)
            if not name.endswith("bias"):
                p *= 1 - self.rate * self.decay
            p -= self.rate * m_hat / (np.sqrt(v_hat) + 1e-8)
        return self.params, norm


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def gelu(x):
    return 0.5 * x * (1 + erf(x / math.sqrt(2)))


def transformer_logits(tokens, model, heads=4):
    tokens = np.asarray(tokens)
    batch, length = tokens.shape
    x = model["embedding"][tokens] + model["position"][:length]
    assert x.shape[-1] % heads == 0, "the width must divide into heads"
    causal = np.tril(np.ones((length, length), dtype=bool))
    for block in model["blocks"]:
        q, k, v = (
            part.reshape(batch, length, heads, -1).transpose(0, 2, 1, 3)
            for part in np.split(layer_norm(x) @ block["qkv"], 3, axis=-1)
        )
        scores = np.where(causal, q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]), -np.inf)
        attention = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attention /= attention.sum(axis=-1, keepdims=True)
        x = x + (attention @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ block["out"]
        x = x + gelu(layer_norm(x) @ block["up"]) @ block["down"]
    return layer_norm(x) @ model["embedding"].T


def lstm_forward(x, lengths, wx, wh, bias, state=None):
    steps, batch, _ = x.shape
    hidden = wh.shape[0]
    if state is None:
        state = np.zeros((2, batch, hidden), dtype=x.dtype)
    h, c = state
    outputs = np.zeros((steps, batch, hidden), dtype=x.dtype)
    for t in range(steps):
        active = t < lengths
        if not active.any():
            break
        z = x[t] @ wx + h @ wh + bias
        i, f, o = [expit(z[:, n * hidden : (n + 1) * hidden]) for n in range(3)]
        cell = f * c + i * np.tanh(z[:, 3 * hidden :])
        c = np.where(active[:, None], cell, c)
        h = np.where(active[:, None], o * np.tanh(cell), h)
        outputs[t, active] = h[active]
    return outputs, (h, c)


class ConvBlock(Layer):
    """Convolution by im2col, batch normalization, ReLU and 2 x 2 max pooling."""

    def __init__(self, rng, c_in, c_out, size=3, momentum=0.1):
        super().__init__()
        self.params["w"] = glorot(rng, c_out, c_in, size, size)
        self.momentum = momentum
        self.running_mean = np.zeros(c_out, DTYPE)
        self.running_var = np.ones(c_out, DTYPE)

    @staticmethod
    def im2col(x, size):
        n, c, h, w = x.shape
        pad = size // 2
        x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        cols = np.zeros((n, c, size, size, h, w), dtype=x.dtype)
        for i, j in np.ndindex(size, size):
            cols[:, :, i, j] = x[:, :, i : i + h, j : j + w]
        return cols.transpose(0, 4, 5, 1, 2, 3).reshape(n * h * w, -1)

    def forward(self, x):
        n, _, h, w = x.shape
        kernel = self.params["w"]
        y = np.dot(self.im2col(x, kernel.shape[-1]), kernel.reshape(len(kernel), -1).T)
        if self.training:
            mean, var = y.mean(axis=0), y.var(axis=0)
            self.running_mean += self.momentum * (mean - self.running_mean)
            self.running_var += self.momentum * (var - self.running_var)
        else:
            mean, var = self.running_mean, self.running_var
        y = np.maximum((y - mean) / np.sqrt(var + 1e-5), 0)
        return y.reshape(n, h // 2, 2, w // 2, 2, -1).max(axis=(2, 4)).transpose(0, 3, 1, 2)
