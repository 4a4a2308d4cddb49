"""Reference implementations of the region tests, on dense genotypes (samples, variants)."""

import numpy as np
from scipy import integrate, optimize, stats
from scipy.special import expit

from popstrat_dask.models.carriers import Carriers, Variants

RHO = [0, 0.01, 0.04, 0.09, 0.25, 0.5, 0.999]


def simulate_study(seed, n=300, k=12, binary=True, missing=0.0, cases=0.4, q=3):
    """Draw genotypes with some LD, covariates, and a trait that depends on a covariate."""
    rng = np.random.default_rng(seed)
    maf = np.exp(rng.uniform(np.log(1 / n), np.log(0.07), k))
    uniform = rng.random((2, n, k))
    for j in range(1, k, 3):
        uniform[..., j] = np.where(rng.random((2, n)) < 0.6, uniform[..., j - 1], uniform[..., j])
    g = (uniform < maf).sum(0).astype(float)
    g[rng.random(g.shape) < missing] = np.nan
    g[rng.choice(n, k, replace=False), np.arange(k)] = 1
    z = np.c_[np.ones(n), rng.normal(size=(n, q - 1))]
    eta = 0.5 * z[:, -1] * (q > 1)
    if not binary:
        return g, z, 3 * rng.normal(eta)
    return g, z, 1.0 * (rng.random(n) < expit(eta + np.log(cases / (1 - cases))))


def from_dense(genotypes, weight=None):
    """Take (n, k) diploid allele counts, NaN where missing, and count each minor allele."""
    columns = np.array(genotypes, float).T
    called = ~np.isnan(columns)
    alleles = np.maximum(2.0 * called.sum(1), 1)
    flip = 2 * np.nansum(columns, axis=1) > alleles
    columns[flip] = 2 - columns[flip]
    mac = np.nansum(columns, axis=1)
    columns = np.where(called, columns, (2 * mac / alleles)[:, None])
    variant, sample = np.nonzero(columns)
    return Carriers(
        np.searchsorted(variant, np.arange(len(columns) + 1)),
        sample.astype(np.uint32),
        columns[variant, sample],
        called[variant, sample],
        columns.shape[1],
        Variants(mac, alleles, weight),
    )


def impute_means(g):
    return np.where(np.isnan(g), np.nanmean(g, axis=0), g)


def fit_null_model(y, z, binary):
    """Return μ, w and φ."""
    if not binary:
        mu = z @ np.linalg.lstsq(z, y)[0]
        return mu, np.ones(len(y)), ((y - mu) ** 2).sum() / (len(y) - z.shape[1])
    beta = np.zeros(z.shape[1])
    for _ in range(12):
        mu = expit(z @ beta)
        beta += np.linalg.solve(z.T * mu * (1 - mu) @ z, z.T @ (y - mu))
    return mu, mu * (1 - mu), 1.0


def adjust_genotypes(g, z, w):
    return impute_means(g) - z @ np.linalg.solve(z.T * w @ z, z.T * w @ impute_means(g))


def compute_scores(g, y, z, binary):
    mu, w, phi = fit_null_model(y, z, binary)
    tilde = adjust_genotypes(g, z, w)
    return tilde.T @ (y - mu) / phi, tilde.T * w @ tilde / phi


def compute_frequencies(g):
    return np.nansum(g, axis=0), np.nanmean(g, axis=0) / 2


def compute_burden_weights(name, g):
    mac, maf = compute_frequencies(g)
    smoothed = (mac + 1) / (2 * (~np.isnan(g)).sum(0) + 2)
    return {
        "sum": np.ones(len(maf)),
        "t1": 1.0 * (maf < 0.01),
        "t5": 1.0 * (maf < 0.05),
        "fp": (maf <= 0.05) / np.sqrt(smoothed * (1 - smoothed)),
        "burden": stats.beta.pdf(maf, 1, 25),
    }[name]


def compute_threshold_weights(g):
    maf = compute_frequencies(g)[1]
    return np.array([maf <= tau for tau in np.unique(maf) if tau <= 0.05], float)


def compute_statistic(name, u, v, g, trait_sd=None):
    """Return a test's statistic. `trait_sd` is None for a binary trait."""

    def t(xi):
        return (xi @ u) ** 2 / (xi @ v @ xi) if xi.any() else np.nan

    if name == "erec":
        used = compute_frequencies(g)[1] <= 0.05
        if trait_sd is None:
            return max(t(used * (u / (np.diag(v) + 1) + sign)) for sign in (1, -1))
        return max(t(used * (u / np.diag(v) / trait_sd + 2 * sign)) for sign in (1, -1))
    statistics = {
        "score": lambda: u @ np.linalg.pinv(v, rcond=1e-9, hermitian=True) @ u,
        "ssu": lambda: u @ u,
        "ssuw": lambda: (u**2 / np.diag(v)).sum(),
        "uminp": lambda: (u**2 / np.diag(v)).max(),
        "skat": lambda: ((compute_burden_weights("burden", g) * u) ** 2).sum(),
        "vt": lambda: max(map(t, compute_threshold_weights(g))),
    }
    return statistics[name]() if name in statistics else t(compute_burden_weights(name, g))


def compute_mixture_tail(x, spectrum):
    """Ruben's series of χ² tails. Its terms are positive, so it has relative accuracy."""
    spectrum = spectrum[spectrum > 1e-9 * spectrum.max()]
    min_eigenvalue, terms = (
        spectrum.min(),
        int(60 * spectrum.max() / spectrum.min() + 2 * x / spectrum.min()),
    )
    powers = ((1 - min_eigenvalue / spectrum) ** np.arange(1, terms + 1)[:, None]).sum(1)
    a = np.zeros(terms)
    a[0] = np.sqrt(min_eigenvalue / spectrum).prod()
    for j in range(1, terms):
        a[j] = powers[:j] @ a[j - 1 :: -1] / (2 * j)
    return a @ stats.chi2.sf(x / min_eigenvalue, len(spectrum) + 2 * np.arange(terms))


def compute_imhof_tail(x, spectrum):
    """Imhof's integral, with absolute accuracy, for spectra too wide for the series."""
    if x <= 0:
        return 1.0
    x, spectrum = x / spectrum.max(), spectrum / spectrum.max()

    def integrand(t, wave):
        return wave(np.arctan(spectrum * t).sum() / 2) / (
            t * ((1 + (spectrum * t) ** 2) ** 0.25).prod()
        )

    near = integrate.quad(lambda t: integrand(t, lambda angle: np.sin(angle - x * t / 2)), 0, 1)[0]
    cosine = integrate.quad(integrand, 1, np.inf, (np.sin,), weight="cos", wvar=x / 2)[0]
    sine = integrate.quad(integrand, 1, np.inf, (np.cos,), weight="sin", wvar=x / 2)[0]
    return 0.5 + (near + cosine - sine) / np.pi


def compute_maximum_tail(z, correlation, draws=400_000):
    rng = np.random.default_rng(0)
    normal = rng.multivariate_normal(np.zeros(len(z)), correlation, draws, method="eigh", tol=1e-6)
    return (np.abs(normal).max(1) >= np.abs(z).max()).mean()


def compute_skato_p(s, psi, tail):
    """`tail` returns a mixture's tail from (x, spectrum)."""
    k, p_values, moments = len(s), [], []
    for rho in RHO:
        root = np.linalg.cholesky((1 - rho) * np.eye(k) + rho)
        spectrum = np.linalg.eigvalsh(root.T @ psi @ root)
        p_values.append(tail((1 - rho) * s @ s + rho * s.sum() ** 2, spectrum))
        moments.append([(spectrum**r).sum() for r in (1, 2, 4)])
    (c1, c2, c4), rho = np.transpose(moments), np.array(RHO)
    d = c2**2 / c4
    q = c1 + (stats.chi2.isf(min(p_values), d) - d) * np.sqrt(c2 / d)
    u, total = psi.sum(1), psi.sum()
    m = psi - np.outer(u, u) / total
    ell, tau = np.linalg.eigvalsh(m), rho * total + (1 - rho) * (u @ u) / total
    ratio = np.sqrt(2 * ell @ ell / (2 * ell @ ell + 4 * u @ m @ u / total))

    def h(x):
        return ell.sum() + (((q - tau * x) / (1 - rho)).min() - ell.sum()) * ratio

    end = optimize.brentq(h, 0, 1e4)
    points = end * (1 - np.geomspace(1e-4, 0.5, 8))
    inside = integrate.quad(
        lambda x: tail(h(x), ell) * stats.chi2.pdf(x, 1),
        0,
        end,
        points=points,
        epsabs=0,
        epsrel=1e-6,
        limit=200,
    )[0]
    return min(7 * min(p_values), inside + stats.chi2.sf(end, 1))


def compute_acat_p(p, weights):
    p, weights = np.minimum(p, 0.999), np.asarray(weights)
    return stats.cauchy.sf(weights @ np.tan((0.5 - p) * np.pi) / weights.sum())


def compute_acatv_p(u, v, g, omega):
    mac, maf = compute_frequencies(g)
    a, is_collapsed = omega**2 * maf * (1 - maf), mac <= 10
    p, weights = list(stats.chi2.sf(u**2 / np.diag(v), 1)[~is_collapsed]), list(a[~is_collapsed])
    if is_collapsed.any():
        xi = omega * is_collapsed
        p.append(stats.chi2.sf((xi @ u) ** 2 / (xi @ v @ xi), 1))
        weights.append(a[is_collapsed].mean())
    return compute_acat_p(p, weights)


def compute_p_value(name, u, v, g):
    """Return a test's asymptotic p-value."""
    omega, sd = compute_burden_weights("burden", g), np.sqrt(np.diag(v))
    if name == "acatv":
        return compute_acatv_p(u, v, g, omega)
    if name == "acato":
        weighted = [
            compute_p_value(test, u, v, g) for test in ("skat", "burden", "acatv", "ssu", "sum")
        ]
        return compute_acat_p([*weighted, compute_acatv_p(u, v, g, np.ones(len(u)))], np.ones(6))
    if name in ("uminp", "vt"):
        xi = compute_threshold_weights(g) if name == "vt" else np.eye(len(u))
        sd = np.sqrt(np.diag(xi @ v @ xi.T))
        return compute_maximum_tail(xi @ u / sd, xi @ v @ xi.T / np.outer(sd, sd))
    if name in ("ssu", "ssuw", "skat"):
        w = {"ssu": np.ones(len(u)), "ssuw": 1 / sd, "skat": omega}[name]
        return compute_imhof_tail(
            compute_statistic(name, u, v, g), np.linalg.eigvalsh(v * np.outer(w, w))
        )
    df = np.linalg.matrix_rank(v, rtol=1e-9) if name == "score" else 1
    return stats.chi2.sf(compute_statistic(name, u, v, g), df)


def compute_aspu_p(u, resampled):
    """Rank the observed scores (k,) among the resampled (k, B), for each power."""
    both = np.c_[u, resampled]
    spu = np.abs([*((both**power).sum(0) for power in range(1, 9)), np.abs(both).max(0)])
    ranks = (spu[:, None, :] >= spu[:, :, None] * (1 - 1e-5)).sum(-1).min(0)
    return (ranks <= ranks[0]).mean()


def compute_saddlepoint_p(score, g, mu):
    """Every sample enters exactly."""

    def tail(x):
        def tilted(t):
            return expit(np.log(mu / (1 - mu)) + g * t)

        if not (np.minimum(g, 0) - g * mu).sum() < x < (np.maximum(g, 0) - g * mu).sum():
            return 0.0
        t = optimize.brentq(lambda t: g @ (tilted(t) - mu) - x, -1e5, 1e5, xtol=1e-14)
        k = np.logaddexp(np.log(1 - mu), np.log(mu) + g * t).sum() - t * g @ mu
        r = np.sign(t) * np.sqrt(2 * (t * x - k))
        v = t * np.sqrt(g**2 @ (tilted(t) * (1 - tilted(t))))
        return stats.norm.sf(abs(r + np.log(v / r) / r))

    return tail(abs(score)) + tail(-abs(score))


def fit_firth(y, x):
    """Return the last coefficient of Firth's logistic regression, and its standard error."""
    beta = np.zeros(x.shape[1])
    for _ in range(200):
        mu = expit(x @ beta)
        w = mu * (1 - mu)
        inverse = np.linalg.inv(x.T * w @ x)
        leverage = w * (x @ inverse * x).sum(1)
        beta += 0.5 * inverse @ x.T @ (y - mu + leverage * (0.5 - mu))
    return beta[-1], np.sqrt(inverse[-1, -1])
