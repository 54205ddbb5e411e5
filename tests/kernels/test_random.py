import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fastda.kernels import noise, random
from tests.support.tensors import assert_near, make_draw, randn, use_reference_backend

draws = st.fixed_dictionaries(
    {
        "seed": st.integers(-(2**63), 2**63 - 1),
        "step": st.integers(0, 2**32 - 1),
        "rank": st.integers(0, 2**16 - 1),
        "stream_id": st.integers(0, 2**16 - 1),
        "hypotheses": st.sampled_from([range(1), range(2), range(3, 4)]),
        "domains": st.sampled_from([range(1), range(2), range(1, 2)]),
    }
)


@settings(max_examples=10)
@given(draws, st.integers(1, 1100))
@pytest.mark.slow
def test_kernels_generate_same_bits_as_reference(triton_backend, device, draw_fields, n):
    """The kernels use Triton's Philox, so this also validates `random.philox` against an independent implementation."""
    draw, labels = make_draw(device, **draw_fields), torch.arange(50, device=device) % 7

    def sample_all():
        return random.uniform(draw, n), *random.sample(draw, (50, 2**33 + 5), n % 200 + 1, labels)

    actual, normal = sample_all(), random.normal(draw, n)
    with use_reference_backend():
        assert all(map(torch.equal, actual, sample_all()))
        torch.testing.assert_close(normal, random.normal(draw, n), rtol=0, atol=1e-5)


def test_kernel_quantile_is_accurate_in_tails(triton_backend, device):
    draw = make_draw(device, seed=1)
    actual = random.normal(draw, 20_000)
    with use_reference_backend():
        expected = random.normal(draw, 20_000)
    assert expected.abs().max() > 4.1  # the last bin
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_samples_pass_goodness_of_fit_tests(device):
    draw = make_draw(device)
    uniform = random.uniform(draw, 200_000)[0].cpu()
    assert uniform.min() >= 0 and uniform.max() < 1
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    assert stats.kstest(random.normal(draw, 200_000)[0].cpu(), "norm").pvalue > 0.01
    keep, normal = (t.cpu() for t in noise.masks(draw, (64, 50, 8, 8)))
    assert stats.binomtest(int(keep.sum()), keep.numel()).pvalue > 0.01
    for selection in (keep, ~keep):  # the noise is independent of the mask
        assert stats.kstest(normal[selection], "norm").pvalue > 0.01


def test_streams_and_adjacent_elements_are_uncorrelated(device):
    shape = (65, 33, 9, 9)
    changes = [{"seed": 1}, {"seed": 2**32}, {"step": 1}, {"step": 2}, {"rank": 1}, {"stream_id": 1}]
    changes += [{"hypotheses": range(1, 2)}, {"domains": range(1, 2)}]
    fields = list(noise.masks(make_draw(device), shape))
    fields += [
        field.roll(shift, dim) for field in fields for dim, shift in [(0, 1), (1, 1), (1, 2), (1, 8), (2, 1), (3, 1)]
    ]
    fields += [field for change in changes for field in noise.masks(make_draw(device, **change), shape)]
    correlation = torch.corrcoef(torch.stack([field.flatten().float() for field in fields]))
    assert correlation.fill_diagonal_(0).abs().max() < 4.5 / fields[0].numel() ** 0.5


def test_sample_is_uniform_and_independent_within_each_domain(device):
    labels = torch.arange(7, device=device) * 10
    index, batch_labels = random.sample(make_draw(device), (7, 5), 20_000, labels)
    source, target = index.view(2, -1).cpu()
    assert torch.equal(batch_labels.cpu(), source * 10)
    assert (source.min(), source.max(), target.min(), target.max()) == (0, 6, 7, 11)
    assert stats.chisquare(torch.bincount(source * 5 + target - 7)).pvalue > 0.01


def test_single_domain_sample_matches_first_of_two_domains(backend, device):
    draw, labels = make_draw(device), torch.arange(7, device=device)
    index, batch_labels = random.sample(draw, (7,), 9, labels)
    assert torch.equal(index, random.sample(draw, (7, 5), 9, labels)[0][:9]) and torch.equal(index, batch_labels)


def test_stacked_groups_match_separate_calls(backend, device):
    x = randn(12, 5, 3, 3, device=device)
    stacked = noise.dropout_noise(x, make_draw(device, hypotheses=range(3), domains=range(2)))
    for group, (rows, expected) in enumerate(zip(x.chunk(6), stacked.chunk(6), strict=True)):
        h, d = divmod(group, 2)
        separate = noise.dropout_noise(rows, make_draw(device, hypotheses=range(h, h + 1), domains=range(d, d + 1)))
        torch.testing.assert_close(separate, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "sigma"), [((6, 70, 3, 5), 1.0), ((2, 3, 17, 17), 0.3), ((10, 33), 0.0)])
def test_dropout_noise_forward_and_backward_match_masks(backend, device, shape, sigma, dtype):
    draw = make_draw(device, seed=5, step=9, stream_id=40_000, hypotheses=range(1, 2), domains=range(2))
    x, grad = randn(*shape, device=device, dtype=dtype).requires_grad_(), randn(*shape, device=device, dtype=dtype)
    keep, normal = noise.masks(draw, shape)
    y = noise.dropout_noise(x, draw, sigma)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert_near(y, x.float() * keep * 2 + sigma * normal, dtype)
    assert torch.equal(torch.autograd.grad(y, x, grad.contiguous())[0], grad * keep * 2)


def test_dropout_propagates_nan(backend, device):
    assert noise.dropout_noise(torch.full((4, 9), torch.nan, device=device), make_draw(device)).isnan().all()


@settings(max_examples=8)
@given(draws, st.integers(1, 9), st.integers(1, 300))
def test_dropout_forward_and_backward_match_stream_bits(backend, device, draw_fields, rows, columns):
    draw, n = make_draw(device, **draw_fields), rows * columns
    x, grad = randn(2, draw.groups * rows, columns, device=device)
    count, i = -(-n // 32), torch.arange(n, device=device)
    keep = (random.generate_words(draw, count)[:, i % count] >> i // count & 1).view_as(x)
    y = noise.dropout(x.requires_grad_(), draw)
    assert torch.equal(y, x * keep * 2) and torch.equal(torch.autograd.grad(y, x, grad)[0], grad * keep * 2)


@given(draws, st.integers(1, 9))
def test_cached_words_are_prefix_of_uncached_words(draw_fields, counters):
    """Only the small draw is precomputed for several steps and cached."""
    draw = make_draw("cpu", **draw_fields)
    random.generate_words(draw, counters).zero_()
    assert torch.equal(random.generate_words(draw, counters), random.generate_words(draw, 1025)[:, : 4 * counters])
