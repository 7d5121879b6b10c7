"""Time a GPU beside the CPU of the same machine: gradients, and whole fits.

    uv run --with "jax[cuda13]" python benchmarks/gpu.py [gradients | FIT ...]

All times are wall times. The inputs are simulated from a seed.
"""

import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from harness import measure

import phylo_ppl as pp
from phylo_ppl.devices import on_device

DEVICES = ("cpu", "gpu")


def random_tree(num_tips, seed=1, age=1.0):
    return pp.simulate_tree(np.log(num_tips) / age, num_tips=num_tips, age=age, seed=seed)


def discrete(num_tips, num_states, batch=1):
    """Return a log-likelihood of its first argument, and the arguments of a batch."""
    rng, tree = np.random.default_rng(1), random_tree(num_tips)
    tips = np.eye(num_states)[rng.integers(num_states, size=num_tips)]
    rates = rng.lognormal(size=(batch, num_states, num_states)) / num_states
    return lambda rates, tree: pp.PhyloCTMC(tree, rates).log_prob(tips), rates, tree


def alignment(num_tips, num_sites):
    tree = random_tree(num_tips, age=0.5)
    tips = np.eye(4)[np.random.default_rng(1).integers(4, size=(num_sites, num_tips))]

    def log_prob(parameters, tree):
        rates = pp.rates.hky(parameters[0], [0.1, 0.2, 0.3, 0.4])
        classes = parameters[1] * np.array([0.1, 0.5, 1.0, 2.4])
        return pp.PhyloMatrix(tree, rates, rate_classes=classes).log_prob(tips).sum()

    return log_prob, np.array([[3.0, 1.0]]), tree


def brownian(num_tips):
    values = np.random.default_rng(1).normal(size=num_tips)

    def log_prob(parameters, tree):
        return pp.BrownianMotion(tree, *parameters, error=0.1).log_prob(values)

    return log_prob, np.array([[1.0, 0.0]]), random_tree(num_tips)


GRADIENTS = {
    "250 tips, 4 states": partial(discrete, 250, 4),
    "The same, 256 matrices at once": partial(discrete, 250, 4, 256),
    "The same, 4,096 at once": partial(discrete, 250, 4, 4096),
    "4,000 tips, 8 states": partial(discrete, 4000, 8),
    "4,000 tips, 64 states": partial(discrete, 4000, 64),
    "100,000 tips, 4 states": partial(discrete, 100_000, 4),
    "100,000 tips, Brownian motion": partial(brownian, 100_000),
    "50 tips, 1,000 sites, 4 rate classes": partial(alignment, 50, 1000),
    "500 tips, 5,000 sites, 4 rate classes": partial(alignment, 500, 5000),
}


def compiled_gradient(case, device, compiler_options=None):
    """Return a call that gives the values and gradients of a case's batch."""
    log_prob, *arguments = case()
    with on_device(device):
        arguments = jax.device_put(arguments)
        gradient = jax.jit(jax.vmap(jax.value_and_grad(log_prob), (0, None)))
        return partial(gradient.lower(*arguments).compile(compiler_options), *arguments)


def wall_seconds(call):
    """Return the median time of a call, over about half a second and at least three calls."""
    times, deadline = [], time.perf_counter() + 0.5
    while len(times) < 3 or time.perf_counter() < deadline:
        times.append(measure(call).wall)
    return np.median(times)


def difference(found, expected):
    """Return the largest relative difference between two results' parts."""
    pairs = zip(*jax.device_get((found, expected)), strict=True)
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)


def gradients():
    with ThreadPoolExecutor() as pool:
        calls = {
            name: [pool.submit(compiled_gradient, case, device) for device in DEVICES]
            for name, case in GRADIENTS.items()
        }
    print(
        "| Likelihood and gradient | CPU, ms | GPU, ms | Ratio | Difference |\n" + "|---" * 5 + "|"
    )
    for name, futures in calls.items():
        on_cpu, on_gpu = (future.result() for future in futures)
        error, cpu, gpu = difference(on_gpu(), on_cpu()), wall_seconds(on_cpu), wall_seconds(on_gpu)
        print(f"| {name} | {cpu * 1e3:.3g} | {gpu * 1e3:.3g} | {cpu / gpu:.2g}x | {error:.0e} |")


def trait(tree, rates):
    tips = pp.PhyloCTMC(tree, rates).sample(jax.random.key(1))
    return pp.Characters.from_tips(tree, tips, states=[f"s{n}" for n in range(len(rates))])


def many_trees(num_trees=500):
    tree, rng = random_tree(1000), np.random.default_rng(1)
    lengths = tree.branch_lengths * rng.lognormal(0, 0.2, (num_trees, tree.num_nodes))
    data, trees = trait(tree, 0.3 * np.ones((4, 4))), map(tree.with_branch_lengths, lengths)
    return partial(pp.fit_trees, pp.models.mk("symmetric"), list(trees), data, num_samples=200)


def many_states():
    tree = random_tree(4000)
    data = trait(tree, 0.5 * (np.eye(32, k=1) + np.eye(32, k=-1)))
    return partial(pp.fit, pp.models.mk("ordered"), tree, data, num_warmup=150, num_samples=150)


FITS = {"many_trees": many_trees, "many_states": many_states}


def whole_fit(name):
    with on_device("cpu"):
        fit = partial(FITS[name](), seed=1, log_likelihood=False, progress_bar=False)
    for device in reversed(DEVICES):
        with warnings.catch_warnings(action="ignore", category=pp.ConvergenceWarning):
            cost = measure(lambda device=device: [fit(device=device)])
        fits = cost.result[0] if isinstance(cost.result[0], pp.Fits) else cost.result
        lp = np.mean([one["sample_stats"]["lp"].mean() for one in fits])
        print(f"{name}, {device}: {cost.wall:.0f} s, {cost.cpu:.0f} CPU s, mean lp {lp:.2f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["gradients", *FITS]:
        gradients() if part == "gradients" else whole_fit(part)
