"""Option pricing, time series and the statistics that go with them."""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np
import scipy.linalg
import scipy.special

TRADING_DAYS = 252


class Side(Enum):
    CALL = 1
    PUT = -1


@dataclass(frozen=True)
class Option:
    strike: float
    expiry: float
    side: Side = Side.CALL

    def payoff(self, spot):
        match self.side:
            case Side.CALL:
                return np.maximum(spot - self.strike, 0.0)
            case Side.PUT:
                return np.maximum(self.strike - spot, 0.0)


@dataclass
class Fit:
    coef: np.ndarray
    stderr: np.ndarray
    p_values: np.ndarray
    iterations: int


def black_scholes(spot, strike, expiry, rate, vol):
    root = np.sqrt(expiry)
    d1 = (np.log(spot / strike) + (rate + vol**2 / 2) * expiry) / (vol * root)
    discounted = strike * np.exp(-rate * expiry)
    price = spot * scipy.special.ndtr(d1) - discounted * scipy.special.ndtr(d1 - vol * root)
    return price, spot * root * np.exp(-(d1**2) / 2) / np.sqrt(2 * np.pi)


def implied_volatility(quotes, spot, strike, expiry, rate=0.02):
    """Invert call prices by Newton's method. A missing quote gives NaN."""
    quotes, strike, expiry = np.broadcast_arrays(quotes, strike, expiry)
    vol = np.where(np.isnan(quotes), np.nan, 0.4)
    for _ in range(50):
        price, vega = black_scholes(spot, strike, expiry, rate, vol)
        step = (price - quotes) / vega
        vol = (vol - step).clip(0.01, 3.0)
        if np.nanmax(np.abs(step)) < 1e-8:
            return vol
    raise RuntimeError("implied volatility did not converge")


def asian_monte_carlo(option, spot, rate, vol, paths=10_000, fixings=52, seed=7):
    rng = np.random.default_rng(seed)
    dt = option.expiry / fixings
    z = rng.standard_normal((paths // 2, fixings))
    z = np.concatenate([z, -z])
    prices = spot * np.exp(np.cumsum((rate - 0.5 * vol**2) * dt + vol * np.sqrt(dt) * z, axis=1))
    values = math.exp(-rate * option.expiry) * option.payoff(prices.mean(axis=1))
    pairs = values.reshape(2, -1).mean(axis=0)
    return float(pairs.mean()), float(pairs.std(ddof=1) / math.sqrt(pairs.size))


def american_binomial(option, spot, rate, vol, steps=400):
    dt = option.expiry / steps
    up = math.exp(vol * math.sqrt(dt))
    p = (math.exp(rate * dt) - 1 / up) / (up - 1 / up)
    assert 0 < p < 1, "the tree admits arbitrage"
    prices = spot * up ** np.arange(-steps, steps + 1, 2)
    values = option.payoff(prices)
    for _ in range(steps):
        prices = prices[:-1] * up
        held = math.exp(-rate * dt) * (p * values[1:] + (1 - p) * values[:-1])
        values = np.maximum(held, option.payoff(prices))
    return values.item()


def garch_likelihood(params, returns):
    """Return the negative log-likelihood of a GJR-GARCH(1, 1), and the annualized volatility."""
    omega, alpha, gamma, beta = params
    if omega <= 0 or alpha + gamma / 2 + beta >= 1:
        return np.inf, None
    shocks = returns - np.mean(returns)
    variance = np.zeros(len(shocks))
    variance[0] = np.var(shocks)
    for t in range(1, len(shocks)):
        news = alpha + gamma if shocks[t - 1] < 0 else alpha
        variance[t] = omega + news * shocks[t - 1] ** 2 + beta * variance[t - 1]
    nll = 0.5 * np.sum(np.log(2 * np.pi * variance) + shocks**2 / variance)
    return nll, np.sqrt(TRADING_DAYS * variance)


def logistic_regression(X, y, ridge=1e-3):
    """Fit by iteratively reweighted least squares, after filling gaps with column medians."""
    X = np.array(X, dtype=float)
    rows, cols = np.nonzero(np.isnan(X))
    X[rows, cols] = np.nanmedian(X, axis=0)[cols]
    X = np.c_[np.ones(len(X)), (X - X.mean(0)) / X.std(0)]
    identity = np.eye(X.shape[1])
    coef, step, iterations = np.zeros(X.shape[1]), np.inf, 0
    while not np.allclose(step, 0, atol=1e-7):
        p = scipy.special.expit(X @ coef)
        factor = scipy.linalg.cho_factor(X.T * (p * (1 - p)) @ X + ridge * identity)
        step = scipy.linalg.cho_solve(factor, X.T @ (y - p) - ridge * coef)
        coef += step
        iterations += 1
    stderr = np.sqrt(np.diag(scipy.linalg.cho_solve(factor, identity)))
    return Fit(coef, stderr, scipy.special.erfc(abs(coef / stderr) / 2**0.5), iterations)


def bootstrap_interval(sample, statistic, resamples=300, level=0.95, seed=11):
    rng = np.random.default_rng(seed)
    draws = (rng.choice(sample, size=len(sample)) for _ in range(resamples))
    estimates = np.fromiter(map(statistic, draws), dtype=float)
    low, high = np.percentile(estimates, [50 * (1 - level), 50 * (1 + level)])
    return statistic(sample), (low, high)
