"""Stateless random numbers from Philox4x32-7. The kernels and the reference implementations generate identical bits.

The key is the seed. The counter is (index in the group, step, stream id and hypothesis, rank and domain).
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastda.kernels.backend import cdiv, is_host_readable, jit, launch_kernel, tl, uses_triton

_WORD_MASK = 0xFFFFFFFF
_ROUNDS = 7  # the fewest that pass BigCrush (Salmon et al., 2011)
_BLOCK = 1024
_MAX_CACHED_COUNTERS, _CACHED_STEPS = 1024, 32  # on a CPU, small draws are batched over steps
DRAW_SCALARS = ["stream_id", "hypothesis", "domain", "domains"]  # kernel arguments that must not be specialised


class Draw(NamedTuple):
    """Identifies the random streams of a batch: one for each hypothesis and domain, hypothesis-major."""

    state: Tensor  # int64 [3] on the device: seed, step, rank
    stream_id: int  # the pass and the layer, below 2**16
    hypotheses: range = range(1)
    domains: range = range(1)

    @property
    def groups(self) -> int:
        return len(self.hypotheses) * len(self.domains)

    def get_kernel_args(self) -> tuple[Tensor, int, int, int, int]:
        """Return the state, followed by the values of `DRAW_SCALARS`."""
        return self.state, self.stream_id, self.hypotheses.start, self.domains.start, len(self.domains)


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Map counters of four 32-bit words to four random words, stored in int64 with undefined upper 32 bits."""
    a, b, c, d = counter
    rounds = torch.arange(_ROUNDS, device=key.device)
    keys = zip(key + 0x9E3779B9 * rounds, (key >> 32) + 0xBB67AE85 * rounds, strict=True)
    for i, (key_a, key_c) in enumerate(keys):
        if i < 3:  # out of place, because the words are not yet broadcast to the full shape
            from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
            a, c = (from_c >> 32) ^ b, (from_a >> 32) ^ d
        else:
            from_a, from_c = a.mul_(0xD2511F53), c.mul_(0xCD9E8D57)
            a, c = (from_c >> 32).bitwise_xor_(b), (from_a >> 32).bitwise_xor_(d)
        a.bitwise_xor_(key_a).bitwise_and_(_WORD_MASK)
        c.bitwise_xor_(key_c).bitwise_and_(_WORD_MASK)
        b, d = from_c, from_a
    return [a, b, c, d]


def generate_words(draw: Draw, counters: int) -> Tensor:
    """Return the first words of each group's stream, as int32 [G, 4 * counters]."""
    if draw.groups * counters > _MAX_CACHED_COUNTERS or not is_host_readable(draw.state):
        return _compute_words(draw, draw.state[1:2], counters)[0]
    seed, step, rank = draw.state.tolist()
    return _precompute_words((seed, step - step % _CACHED_STEPS, rank), draw[1:], counters)[
        step % _CACHED_STEPS
    ].clone()


@functools.lru_cache(128)
def _precompute_words(state: tuple[int, int, int], stream_fields: tuple[Any, ...], counters: int) -> Tensor:
    """A small draw is dominated by the overhead of about 100 PyTorch calls, which this amortises over steps."""
    draw = Draw(torch.tensor(state, device="cpu"), *stream_fields)
    return _compute_words(draw, draw.state[1] + torch.arange(_CACHED_STEPS, device="cpu"), counters)


def _compute_words(draw: Draw, steps: Tensor, counters: int) -> Tensor:
    """Return the result of `generate_words` at each of `steps`."""
    seed, _, rank = draw.state
    device, step = draw.state.device, steps.view(-1, 1, 1, 1)
    index = torch.arange(counters, device=device)
    hypothesis = torch.arange(draw.hypotheses.start, draw.hypotheses.stop, device=device).view(-1, 1, 1)
    domain = torch.arange(draw.domains.start, draw.domains.stop, device=device).view(-1, 1)
    lanes = philox([index, step, hypothesis + (draw.stream_id << 16), domain + (rank << 16)], seed)
    result = torch.empty(len(steps), draw.groups, counters, 4, dtype=torch.int32, device=device)
    for column, lane in zip(result.unbind(3), lanes, strict=True):
        column.copy_(lane.flatten(1, 2))
    return result.flatten(2)


def generate_int16(draw: Draw, pixels: int, channels: int) -> Tensor:
    """Return int16 [G, pixels, channels]. Each pixel starts at a new counter, and a counter covers 8 channels."""
    counters = cdiv(channels, 8)
    bits = generate_words(draw, pixels * counters).view(torch.int16)
    return bits.view(draw.groups, pixels, 8 * counters)[..., :channels]


def bits_to_normal(bits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Map int16 `bits` to normal quantiles: the upper 15 bits select one of 2**15 equiprobable bins' midpoints."""
    # A table lookup is three times faster than erfinv.
    table = (_get_quantile_table if is_host_readable(bits) else _build_quantile_table)(dtype, bits.device)
    return table.index_select(0, bits.view(torch.uint16).int().flatten()).view(bits.shape)


def _build_quantile_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    bit_patterns = torch.arange(2**16, dtype=torch.int32, device=device).short()
    return (bit_patterns | 1).float().mul_(2**-15).erfinv_().mul_(math.sqrt(2)).to(dtype)


_get_quantile_table = functools.cache(_build_quantile_table)


@jit
def open_stream(state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int, group: int) -> tl.tuple:
    """Return the seed, and the three counter words that are constant within a group."""
    stream_word = stream_id << 16 | hypothesis + group // domains
    rank_word = tl.load(state + 2).to(tl.int32) << 16 | domain + group % domains
    return tl.load(state), tl.load(state + 1).to(tl.int32), stream_word, rank_word


@jit
def generate_stream_words(stream: tl.tuple, counter: tl.tensor) -> tl.tensor:
    """Triton version of `generate_words`: the four words of each counter are adjacent along the last axis."""
    a, b, c, d = tl.philox(stream[0], counter, stream[1], stream[2], stream[3], 7)
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d)).to(tl.int32, bitcast=True)


@jit
def generate_stream_int16(stream: tl.tuple, pixel: tl.tensor, block: int, C: int, COLUMNS: tl.constexpr) -> tl.tensor:
    """Triton version of `generate_int16`, as int32, for pixels [rows, 1] and channel block `block`."""
    octet = block * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    word = generate_stream_words(stream, pixel * ((C + 7) >> 3) + octet)
    return tl.interleave(word << 16 >> 16, word >> 16)


@jit
def compute_normal_quantile(bits: tl.tensor) -> tl.tensor:
    """Triton version of `bits_to_normal`: a polynomial fit of sqrt(2) erfinv(u) / u, with an error of at most 3e-6."""
    u = (bits | 1).to(tl.float32) * 3.0517578125e-05
    t = tl.log((1 - u) * (1 + u)) * -0.2 - 1
    p = (((0.0017446186 * t - 0.007803801) * t + 0.003677083) * t + 0.02160256) * t - 0.04833103
    return u * (((((p * t + 0.046707705) * t + 0.023456143) * t - 0.2568615) * t + 1.5110875) * t + 2.9412997)


@jit(do_not_specialize=DRAW_SCALARS)
def _fill_kernel(
    out: tl.tensor, n: int, state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    NORMAL: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes out [G, n]: normals from 16 bits each, or uniforms from 24."""
    block, group = tl.program_id(0), tl.program_id(1)
    stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
    if NORMAL:
        values = compute_normal_quantile(generate_stream_int16(stream, 0, block, n, BLOCK))
    else:
        word = generate_stream_words(stream, block * (BLOCK // 4) + tl.arange(0, BLOCK // 4)[None, :])
        values = (word & 0xFFFFFF).to(tl.float32) * 5.9604644775390625e-08
    i = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + group.to(tl.int64) * n + i, values, i < n)


@jit(do_not_specialize=[*DRAW_SCALARS, "first_size", "last_size", "batch"])
def _sample_kernel(
    index: tl.tensor, batch_labels: tl.tensor, labels: tl.tensor, first_size: tl.int64, last_size: tl.int64,
    batch: int, state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """index = 63 random bits modulo the domain's size, plus its offset; batch_labels = labels[index] in domain 0."""
    i, group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
    low, high, _, _ = tl.philox(stream[0], i, stream[1], stream[2], stream[3], 7)
    bits = (high & 0x7FFFFFFF).to(tl.int64) << 32 | low.to(tl.int64)
    row = bits % tl.where(group == 0, first_size, last_size) + group * first_size
    tl.store(index + group * batch + i, row, i < batch)
    labelled = (i < batch) & (group == 0)
    tl.store(batch_labels + i, tl.load(labels + row, labelled), labelled)


def _launch_fill(draw: Draw, n: int, normal: bool) -> Tensor:
    out = torch.empty(draw.groups, n, dtype=torch.float32, device=draw.state.device)
    grid = cdiv(n, _BLOCK), draw.groups
    launch_kernel(_fill_kernel, grid, out, n, *draw.get_kernel_args(), NORMAL=normal, BLOCK=_BLOCK)
    return out


def uniform(draw: Draw, n: int) -> Tensor:
    """Sample fp32 [G, n] uniformly from [0, 1)."""
    if uses_triton(draw.state):
        return _launch_fill(draw, n, normal=False)
    return (generate_words(draw, cdiv(n, 4))[:, :n] & 0xFFFFFF).float().mul_(2**-24)


def normal(draw: Draw, n: int) -> Tensor:
    """Sample fp32 [G, n] from the standard normal distribution."""
    if uses_triton(draw.state):
        return _launch_fill(draw, n, normal=True)
    return bits_to_normal(generate_int16(draw, 1, n)[:, 0])


def sample(draw: Draw, sizes: tuple[int, ...], batch: int, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Sample `batch` rows with replacement from each of one or two domains that are concatenated in a pool.

    Args:
        draw: The random streams.
        sizes: The number of rows in each domain.
        batch: The number of rows to sample per domain.
        labels: The labels of the first domain's rows.

    Returns:
        The indices into the pool, int64 [len(sizes) * batch], and the first domain's labels [batch].
    """
    assert len(sizes) in (1, 2) and min(sizes) > 0 and len(labels) >= sizes[0]
    draw = draw._replace(hypotheses=draw.hypotheses[:1], domains=range(len(sizes)))
    if uses_triton(draw.state):
        index, batch_labels = draw.state.new_empty(len(sizes) * batch), labels.new_empty(batch)
        arguments = index, batch_labels, labels.contiguous(), sizes[0], sizes[-1], batch, *draw.get_kernel_args()
        launch_kernel(_sample_kernel, (cdiv(batch, 128), len(sizes)), *arguments, BLOCK=128)
        return index, batch_labels
    bits = generate_words(draw, batch).view(torch.int64)[:, ::2] & (2**63 - 1)
    first_index = bits[0] % sizes[0]
    index = torch.cat([first_index, bits[1] % sizes[1] + sizes[0]]) if len(sizes) > 1 else first_index
    return index, labels.index_select(0, first_index)
