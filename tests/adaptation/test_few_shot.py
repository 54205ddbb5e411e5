"""The refit of the teacher's hypotheses to labelled target rows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.adaptation.few_shot import CenteredKernel, compute_posterior


def create_problem(seed, row_count, class_count):
    """Return the rows, their labels, and the probabilities of an accurate and of a random hypothesis."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(class_count, (row_count,), generator=generator)
    signal = torch.eye(class_count)[labels]
    rows, first, second = torch.randn(3, row_count, class_count, generator=generator)
    return rows + signal, labels, torch.stack([first + 5 * signal, second]).softmax(2)


def fit_posterior(rows, priors, labels, reference):
    kernels = [CenteredKernel(embed, reference) for embed in (torch.clone, torch.tanh)]
    covariances = [kernel.compute_covariance(rows, rows[: len(labels)]) for kernel in kernels]
    return compute_posterior(covariances, priors, torch.zeros(len(priors)), labels)


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 1000), st.integers(2, 12), st.integers(2, 5))
def test_held_out_scores_equal_a_refit_without_the_label(seed, labelled_count, class_count):
    rows, labels, priors = create_problem(seed, 20, class_count)
    actual = fit_posterior(rows, priors, labels[:labelled_count], rows).held_out_scores[-1]
    refit = fit_posterior(rows, priors, labels[: labelled_count - 1], rows)
    torch.testing.assert_close(actual, refit.weights @ refit.scores[:, 0], atol=1e-4, rtol=0)


def test_labels_shift_weight_to_the_accurate_hypothesis():
    rows, labels, priors = create_problem(0, 100, 4)
    assert fit_posterior(rows, priors, labels[:30], rows).weights[0] > 0.99


@pytest.mark.parametrize("labelled_count", [1, 5])
def test_identical_rows_give_finite_scores(labelled_count):
    _, labels, priors = create_problem(0, 40, 3)
    rows = torch.full((40, 3), 7.3)
    assert all(tensor.isfinite().all() for tensor in fit_posterior(rows, priors, labels[:labelled_count], rows))
