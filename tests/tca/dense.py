"""A reference implementation of the paper's equations, one site at a time in float64."""

import numpy as np
from scipy.stats import norm


def build_design(model):
    fractions, cell_covariates = model.fractions, model.design.cell
    interactions = [fractions[h] * cell_covariates[c] for c, h in model.gamma.columns]
    return np.column_stack([fractions, *interactions, model.design.global_[model.delta.columns]])


def stack_coefficients(model):
    return np.hstack([model.mu, model.gamma, model.delta])


def build_covariance(model, site):
    """Return Σ, the covariance between a person's cell types."""
    sigma = model.sigma.loc[site].to_numpy()
    common_sigma = model.common_sigma.loc[site].to_numpy()
    return np.where(np.eye(len(sigma)), sigma**2, np.outer(common_sigma, common_sigma))


def compute_bulk_std(model):
    w = model.fractions.to_numpy()
    cell_variances = [((w @ build_covariance(model, site)) * w).sum(1) for site in model.mu.index]
    return np.sqrt(np.array(cell_variances) + model.tau**2)


def compute_log_likelihood(model, betas):
    """Evaluate equation 17."""
    means = stack_coefficients(model) @ build_design(model).T
    return np.nansum(norm.logpdf(betas, means, compute_bulk_std(model)), 1)


def compute_posterior(model, betas, site):
    """Evaluate equations 9 and 11, with the global covariates' term subtracted."""
    prior_precision = np.linalg.inv(build_covariance(model, site))
    means, covariances = [], []
    for sample, w in model.fractions.iterrows():
        prior_mean = model.mu.loc[site].to_numpy().copy()
        for name, value in model.design.cell.loc[sample].items():
            prior_mean += value * model.gamma[name].loc[site].to_numpy()
        x = betas.loc[site, sample] - model.design.global_.loc[sample] @ model.delta.loc[site]
        covariance = np.linalg.inv(np.outer(w, w) / model.tau**2 + prior_precision)
        means.append(covariance @ (prior_precision @ prior_mean + w.to_numpy() * x / model.tau**2))
        covariances.append(covariance)
    return np.array(means), np.array(covariances)
