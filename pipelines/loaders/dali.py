"""The DALI pipeline for training and evaluation: decode the crop, resize and flip. Without a GPU it uses CPU operators.

It is stateless: files and crops come from the same sampler as in the other loaders. Its output is uint8, which the
network's first kernel normalises.
"""

import collections
import contextlib
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from PIL import Image
from torch import Tensor

from fastda.pipelines import workers
from fastda.pipelines.datasets import decode
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.loaders.batches import Sampler, SampleRef, TrainingBatches, list_consecutive_samples
from fastda.pipelines.preprocess import Crop, Preprocess

_FILTERS = {"bilinear": types.DALIInterpType.INTERP_LINEAR, "bicubic": types.DALIInterpType.INTERP_CUBIC}
_Inputs = tuple[list[np.ndarray], np.ndarray, np.ndarray, np.ndarray]  # files; int32 (left, top), (right, bottom), flip


def load_training_batches(sampler: Sampler, steps: range, device: torch.device) -> TrainingBatches:
    prefetched, current = itertools.tee(map(sampler.select_samples, steps))
    sample_count = len(sampler.domains) * sampler.batch_size
    batches = _decode_batches((samples for samples, _ in prefetched), sample_count, sampler.preprocess, device)
    try:
        for pixels, (_, labels) in zip(batches, current, strict=True):
            yield pixels, labels.pin_memory() if device.type == "cuda" else labels
    finally:
        batches.close()


def load_evaluation_batches(
    dataset: DomainDataset, preprocess: Preprocess, batch_size: int, device: torch.device
) -> Iterator[Tensor]:
    return _decode_batches(
        (list_consecutive_samples(dataset, start, batch_size) for start in range(0, len(dataset), batch_size)),
        batch_size,
        preprocess,
        device,
    )


def _decode_batches(
    sample_batches: Iterable[list[SampleRef]], batch_size: int, preprocess: Preprocess, device: torch.device
) -> Generator[Tensor, None, None]:
    """Yield uint8 [n,H,W,3] on `device` for each list of samples. Files that DALI rejects are rerouted to Pillow."""
    remaining = iter(sample_batches)
    while True:
        submitted, remaining = itertools.tee(remaining)
        try:
            with contextlib.closing(_run_pipeline(submitted, batch_size, preprocess, device)) as batches:
                for pixels in batches:
                    next(remaining)
                    yield pixels
            return
        except RuntimeError:
            failed = next(remaining, [])
            if not sum(_reroute_if_rejected(sample, preprocess, device) for sample in failed):
                raise
            remaining = itertools.chain([failed], remaining)  # a pipeline cannot continue after an error


def _reroute_if_rejected(sample: SampleRef, preprocess: Preprocess, device: torch.device) -> bool:
    """Decode one file alone, because DALI's errors do not identify it. If that fails, assign the file to Pillow."""
    files = sample.dataset.images
    if not isinstance(files, FileList) or not files.metadata["conformant"][sample.sample_index]:
        return False
    try:
        list(_run_pipeline([[sample]], 1, preprocess, device))
    except RuntimeError:
        files.metadata["conformant"][sample.sample_index] = False
        return True
    return False


def _run_pipeline(
    sample_batches: Iterable[list[SampleRef]], batch_size: int, preprocess: Preprocess, device: torch.device
) -> Generator[Tensor, None, None]:
    """Build and run one pipeline. DALI prefetches two batches, using its own buffers and streams."""
    use_gpu = device.type == "cuda"
    device_id = (torch.cuda.current_device() if device.index is None else device.index) if use_gpu else None
    thread_count = min(workers.count_cores(), 16)
    prefetched, current = itertools.tee(sample_batches)
    inputs = _prefetch_inputs(prefetched, preprocess, min(thread_count, 8))
    pipeline = Pipeline(batch_size, thread_count, device_id, prefetch_queue_depth=2, exec_dynamic=True)
    with pipeline:
        files, start, end, flip = fn.external_source(lambda: next(inputs), num_outputs=4)
        images = fn.decoders.image_slice(
            files,
            start=start,
            end=end,
            axis_names="WH",
            device="mixed" if use_gpu else "cpu",
            output_type=types.DALIImageType.RGB,
            adjust_orientation=False,  # `_encode_sample` applies the EXIF orientation
            jpeg_fancy_upsampling=True,  # as Pillow's libjpeg does
            hw_decoder_load=0.0,  # the hardware decoder rounds differently, and DALI chooses which images it gets
            affine=False,  # ranks on one machine would pin their threads to the same cores
        )
        output_size, interpolation = [preprocess.height, preprocess.width], _FILTERS[preprocess.interpolation]
        resized: Any = fn.resize(images, size=output_size, interp_type=interpolation, antialias=True)
        pipeline.set_outputs(fn.flip(resized, horizontal=flip))
    try:
        for _ in current:
            (batch,) = pipeline.run()  # waits for DALI's own work on this batch, never for the caller's stream
            yield torch.from_dlpack(batch.as_tensor())
    finally:
        inputs.close()


def _prefetch_inputs(
    sample_batches: Iterable[list[SampleRef]], preprocess: Preprocess, thread_count: int
) -> Generator[_Inputs, None, None]:
    """Read files in a thread pool, because DALI calls its source on the thread that launches the training steps."""
    pending: collections.deque[Future[_Inputs]] = collections.deque()
    pool = ThreadPoolExecutor(thread_count, "fastda-read")
    try:
        for samples in sample_batches:
            pending.append(pool.submit(_build_inputs, samples, preprocess))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _build_inputs(samples: list[SampleRef], preprocess: Preprocess) -> _Inputs:
    files, crops = zip(*(_encode_sample(sample, preprocess) for sample in samples), strict=True)
    crop_array = np.array(crops, np.int32)
    return (
        [np.frombuffer(file, np.uint8) for file in files],
        crop_array[:, :2].copy(),
        crop_array[:, 2:4].copy(),
        crop_array[:, 4].copy(),
    )


def _encode_sample(sample: SampleRef, preprocess: Preprocess) -> tuple[bytes, Crop]:
    """Return encoded bytes and a crop for DALI: the file itself if it is conformant, or else a BMP made by Pillow."""
    storage = sample.dataset.images
    needs_padding = preprocess.crop_mode == "border" and sample.uniforms is None
    if isinstance(storage, FileList) and storage.metadata["conformant"][sample.sample_index] and not needs_padding:
        width, height, *_ = storage.metadata[sample.sample_index].tolist()
        return decode.read_bytes(storage[sample.sample_index]), preprocess.compute_crop(width, height, sample.uniforms)
    image = sample.dataset.load_image(sample.sample_index)
    assert isinstance(image, Image.Image)
    if isinstance(storage, FileList) or needs_padding:
        image = Image.fromarray(preprocess.apply(image, sample.uniforms).numpy())
        crop = Crop(0, 0, preprocess.width, preprocess.height)
    else:
        crop = preprocess.compute_crop(*image.size, sample.uniforms)
    bitmap = io.BytesIO()
    image.save(bitmap, "BMP")
    return bitmap.getvalue(), crop
