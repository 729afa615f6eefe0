"""Whitening by pairs, written out from its formulas."""

import numpy as np
import scipy.linalg
from sklearn.neighbors import NearestNeighbors


def by_the_formula(x, v, rows):
    x, n = x.astype(np.float64), len(x)
    std = x.std(axis=0) + 1e-3
    noise = np.cov(((x - v) / std).T, bias=True)
    noise = noise / np.diag(noise).mean() + (0.03 + 0.1 * x.shape[1] / n) * np.eye(len(std))
    s, (values, axes) = n / (n + 50), np.linalg.eigh(noise)
    return (rows - s * x.mean(axis=0)) / std**s @ axes @ np.diag(values ** (-s / 2)) @ axes.T


def on_blocks(deliveries, widths, rows):
    """`deliveries` are pairs of x and v. The features' signs are left open."""
    x, v = (np.vstack(each).astype(np.float64) for each in zip(*deliveries, strict=True))
    pairs, trusts = [], []
    for own, views in (each for each in deliveries if len(each[0]) > 70):
        y = _whitened(own.astype(np.float64), views, None, 0, widths)(own)
        nearest = NearestNeighbors(n_neighbors=3, metric="cosine").fit(y).kneighbors()[1]
        pairs += [own[i] - own[j] for i, each in enumerate(nearest) for j in each]
        trusts += [1 / (1 + (700 / len(own)) ** 2)] * 3 * len(own)
    e = np.array(pairs) * np.sqrt(trusts)[:, None] if pairs else None
    whiten, n = _whitened(x, v, e, sum(trusts) / 3 / len(x), widths), len(x)
    imagined = whiten(np.diag(_std(x, widths))) - whiten(0 * x[:1])
    _, singular, axes = np.linalg.svd(np.vstack([whiten(x) - whiten(x).mean(axis=0), imagined]))
    variances, f = singular**2 / (n + 1), (300 / (n + 300)) ** 2
    gains = f + (1 - f) * 4 * variances / ((variances + 1) * (variances + 4))
    return whiten(rows) @ axes.T * np.sqrt(gains)


def _std(x, widths):
    blocks = np.split(x.var(axis=0), np.cumsum(widths)[:-1])
    return np.concatenate([each.clip(0.35 * each.mean()) for each in blocks]) ** 0.5 + 1e-3


def _whitened(x, v, e, trust, widths):
    n, std = len(x), _std(x, widths)
    noise = np.cov(((x - v) / std).T, bias=True)
    noise /= np.trace(noise) / len(std)
    if e is not None:
        of_e = (e / std).T @ (e / std)
        noise += trust / 2 * (of_e / np.trace(of_e) * len(std) - noise)
    block, s = np.repeat(range(len(widths)), widths), n / (n + 50)
    w = np.diag(np.where(block == block[-1], 1, max(0.7 * n / (n + 700), 0.01)))
    level = np.array([std[block == each].mean() for each in block])
    ridge = (0.03 + 0.1 * len(std) / n) * np.eye(len(std))
    power = scipy.linalg.fractional_matrix_power(w @ noise @ w + ridge, -s / 2).real
    scale = (level[-1] / level) ** (1 - s) / std**s
    return lambda rows: (rows - s * x.mean(axis=0)) * scale @ w @ power


def assert_same_but_for_signs(found, expected, atol):
    signs = np.sign(np.sum(found * expected, axis=0))
    np.testing.assert_allclose(found * signs, expected, atol=atol)
