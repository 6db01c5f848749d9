"""Times neural-tangents for the other benchmarks. It runs in an environment of its own: see docs/performance.md."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import jax
import jax.numpy as jnp


def median_seconds(job: Callable[[], Any], rounds: int = 5) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        jax.block_until_ready(job())
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def kernel_function(weight_variance: Any, bias_variance: Any) -> Callable[..., Any]:
    from neural_tangents import stax

    def layer() -> Any:
        return stax.Dense(1, weight_variance**0.5, bias_variance**0.5)

    return stax.serial(*(part for _ in range(3) for part in (layer(), stax.Relu())), layer())[2]


def normal(seed: int, *shape: int) -> Any:
    return jax.random.normal(jax.random.PRNGKey(seed), shape)


def gram(n: int, features: int) -> dict[str, float]:
    x, weights = normal(0, n, features), normal(1, n, n)
    results = {}
    for get in ("nngp", "ntk"):

        def loss(parameters: Any, x: Any, weights: Any, get: str = get) -> Any:
            lengthscale, weight_variance, bias_variance = parameters
            return (kernel_function(weight_variance, bias_variance)(x / lengthscale, None, get) * weights).sum()

        step = jax.jit(jax.value_and_grad(loss))
        results[get] = median_seconds(lambda step=step: step((jnp.ones(features), 2.0, 0.1), x, weights))
    return results


def flow(n: int, features: int, tests: int, rounds: int, *counts: int) -> dict[str, float]:
    from neural_tangents import predict

    x, y, x_test = normal(0, n, features), normal(1, n, 1), normal(2, tests, features)
    kernel = jax.jit(kernel_function(2.0, 0.1), static_argnames="get")
    results = {}
    for count in counts:
        times = jnp.logspace(0, 4, count)

        def build() -> Any:
            return predict.gradient_descent_mse_ensemble(kernel, x, y, diag_reg=0.01, diag_reg_absolute_scale=True)

        def call(predictor: Any, times: Any = times) -> Any:
            return tuple(predictor(t=times, x_test=x_test, get="ntk", compute_cov=True))

        results[f"first {count}"] = median_seconds(lambda: call(build()), rounds)
        results[f"again {count}"] = median_seconds(partial(call, build()), rounds)
    return results


def images(pools: int, rows: int, columns: int) -> dict[str, float]:
    """Seconds for each pair of 32 x 32 x 3 images, under the networks of ``images.py``."""
    from neural_tangents import stax

    layer = stax.Conv(1, (3, 3), padding="SAME", W_std=2**0.5), stax.Relu()
    pool = stax.AvgPool((2, 2), (2, 2))
    body = [*layer, *layer, pool, *layer, pool, *layer, stax.GlobalAvgPool()] if pools else [*layer * 4, stax.Flatten()]
    kernel = jax.jit(stax.serial(*body, stax.Dense(1, 2**0.5))[2], static_argnames="get")
    x1, x2 = normal(0, rows, 32, 32, 3), normal(1, columns, 32, 32, 3)
    return {get: median_seconds(partial(kernel, x1, x2, get=get), 3) / (rows * columns) for get in ("nngp", "ntk")}


if __name__ == "__main__":
    # neural-tangents imports these for features that are not timed here.
    for name in ("tensorflow", "tf2jax", "neural_tangents.experimental"):
        sys.modules[name] = MagicMock()
    task, dtype, *sizes = sys.argv[1:]
    jax.config.update("jax_enable_x64", dtype == "float64")
    print(json.dumps({"gram": gram, "flow": flow, "images": images}[task](*map(int, sizes))))
