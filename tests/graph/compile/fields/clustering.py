"""Clustering and graph algorithms."""

import heapq
import logging

import numpy as np
from scipy import linalg, sparse
from scipy.special import logsumexp

log = logging.getLogger(__name__)


class KMeans:
    def __init__(self, n_clusters, max_iter=50, seed=0):
        self.n_clusters = n_clusters
        self.max_iter = max_iter
        self.rng = np.random.default_rng(seed)

    def _seed_centres(self, X):
        centres = [X[self.rng.integers(len(X))]]
        while len(centres) < self.n_clusters:
            nearest = np.min([((X - c) ** 2).sum(axis=1) for c in centres], axis=0)
            centres.append(X[self.rng.choice(len(X), p=nearest / nearest.sum())])
        return np.array(centres)

    def fit_predict(self, X):
        X = np.asarray(X, dtype=float)
        if len(X) < self.n_clusters:
            raise ValueError("fewer samples than clusters")
        centres = self._seed_centres(X)
        labels = None
        for _ in range(self.max_iter):
            distances = np.linalg.norm(X[:, None] - centres[None], axis=2)
            previous, labels = labels, distances.argmin(axis=1)
            if previous is not None and np.array_equal(previous, labels):
                break
            for k in range(self.n_clusters):
                members = X[labels == k]
                if len(members):
                    centres[k] = members.mean(axis=0)
        self.centres_ = centres
        self.inertia_ = np.sum(distances.min(axis=1) ** 2)
        return labels, centres


def gaussian_logpdf(X, mean, cov):
    try:
        chol = linalg.cholesky(cov, lower=True)
    except linalg.LinAlgError:
        log.warning("singular covariance, keeping only its diagonal")
        chol = np.diag(np.sqrt(np.diag(cov) + 1e-6))
    z = linalg.solve_triangular(chol, (X - mean).T, lower=True)
    return -0.5 * ((z**2).sum(axis=0) + len(mean) * np.log(2 * np.pi)) - np.log(np.diag(chol)).sum()


def gaussian_mixture(X, means, tol=1e-4, max_iter=40):
    n, d = X.shape
    k = len(means)
    weights = np.full(k, 1 / k)
    covs = np.tile(np.cov(X, rowvar=False), (k, 1, 1))
    history = []
    for _ in range(max_iter):
        joint = np.column_stack([gaussian_logpdf(X, means[j], covs[j]) for j in range(k)])
        joint += np.log(weights)
        evidence = logsumexp(joint, axis=1, keepdims=True)
        history.append(evidence.mean())
        if len(history) > 1 and abs(history[-1] - history[-2]) < tol:
            break
        resp = np.exp(joint - evidence)
        counts = resp.sum(axis=0)
        weights, means = counts / n, resp.T @ X / counts[:, None]
        for j in range(k):
            centred = X - means[j]
            covs[j] = (resp[:, j] * centred.T) @ centred / counts[j] + 1e-6 * np.eye(d)
    return {"weights": weights, "means": means, "covariances": covs, "history": history}


def pagerank(adjacency, damping=0.85, tol=1e-8):
    n = adjacency.shape[0]
    degree = np.asarray(adjacency.sum(axis=1)).ravel()
    dangling = degree == 0
    with np.errstate(divide="ignore"):
        scale = 1.0 / degree
    scale[dangling] = 0
    transition = (sparse.diags(scale) @ adjacency).T.tocsr()
    rank = np.ones(n) / n
    while True:
        updated = damping * (transition @ rank + rank[dangling].sum() / n) + (1 - damping) / n
        if np.abs(updated - rank).sum() < tol:
            return updated, np.argsort(-updated)[:10]
        rank = updated


def floyd_warshall(n, edges, lengths):
    dist = np.full((n, n), np.inf)
    dist[edges[:, 0], edges[:, 1]] = lengths
    dist = np.minimum(dist, dist.T)
    dist[np.diag_indices(n)] = 0
    for k in range(n):
        np.minimum(dist, dist[:, k, None] + dist[k], out=dist)
    if (np.diag(dist) < 0).any():
        raise ValueError("the graph has a negative cycle")
    return dist, dist[np.isfinite(dist)].max()


def dijkstra(graph, source):
    dist = np.full(graph.shape[0], np.inf)
    parent = -np.ones(graph.shape[0], dtype=int)
    dist[source] = 0.0
    queue = [(0.0, source)]
    settled = set()
    while queue:
        d, node = heapq.heappop(queue)
        if node in settled:
            continue
        settled.add(node)
        for edge in range(graph.indptr[node], graph.indptr[node + 1]):
            other = int(graph.indices[edge])
            if (through := d + graph.data[edge]) < dist[other]:
                dist[other], parent[other] = through, node
                heapq.heappush(queue, (through, other))
    return dist, parent
