"""Strict structural validation of JPEG and PNG files.

Decoders agree on well-formed files that use the common subset of each format. Outside that subset, each decoder has its
own error recovery and colour conversion. These checks are an allowlist: an unknown feature fails them.
"""

import io
import math
import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

# JPEG marker codes (ITU-T T.81, table B.1).
_SOF_BASELINE, _SOF_PROGRESSIVE, _DHT, _SOS, _DQT, _DRI, _APP14 = 0xC0, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD, 0xEE
_ALLOWED_MARKERS = {_SOF_BASELINE, _SOF_PROGRESSIVE, _DHT, _SOS, _DQT, _DRI, *range(0xE0, 0xF0), 0xFE}
_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_SAMPLING_FACTORS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2 and 4:2:0
_PNG_METADATA = rb"(?:bKGD|cHRM|gAMA|iCCP|iTXt|pHYs|sRGB|tEXt|tIME|zTXt)*"
_PNG_CHUNK_ORDER = re.compile(rb"IHDR%b(?:IDAT)+%bIEND" % (_PNG_METADATA, _PNG_METADATA))


class _Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_data: bytes  # the entropy-coded data after a scan header; empty for other markers


def is_conformant(content: bytes) -> bool:
    """Return whether `content` is a well-formed 8-bit JPEG or PNG file in the subset that all decoders support.

    A conformant JPEG has been decoded once, at 1/8 of its size.
    """
    try:
        if content.startswith(b"\xff\xd8"):
            return _is_conformant_jpeg(content)
        return content.startswith(b"\x89PNG\r\n\x1a\n") and _is_conformant_png(content)
    except (ValueError, IndexError, OSError, struct.error, zlib.error):
        return False


def _is_conformant_jpeg(content: bytes) -> bool:
    """Accept Huffman-coded greyscale or YCbCr, either baseline with one scan or progressive with all of its scans."""
    segments = list(_iterate_jpeg_segments(content))
    markers, payloads = [segment.marker for segment in segments], {marker: payload for marker, payload, _ in segments}
    (frame,) = (segment for segment in segments if segment.marker in (_SOF_BASELINE, _SOF_PROGRESSIVE))
    bit_depth, height, width = struct.unpack_from(">BHH", frame.payload)
    component_ids, sampling = frame.payload[6::3], frame.payload[7::3]
    if bit_depth != 8 or component_ids not in (b"\1", b"\1\2\3") or sampling not in _SAMPLING_FACTORS:
        return False
    # An Adobe segment whose transform flag is not 1 declares three components to be something other than YCbCr.
    if len(sampling) == 3 and any(marker == _APP14 and payload[11:12] != b"\1" for marker, payload, _ in segments):
        return False
    first_scan = markers.index(_SOS)
    if not {_DQT, _DHT} <= set(markers[:first_scan]) or not set(markers[first_scan:]) <= {_DHT, _SOS}:
        return False
    scans = [segment for segment in segments if segment.marker == _SOS]
    restart_interval = int.from_bytes(payloads.get(_DRI, b""))
    if frame.marker == _SOF_PROGRESSIVE:
        return not restart_interval and _is_progression_complete(scans, component_ids)
    (scan,) = scans
    if scan.payload[1:-3:2] != component_ids or scan.payload[-3:] != b"\0\x3f\0":
        return False
    mcu_count = math.ceil(width / (8 * (sampling[0] >> 4))) * math.ceil(height / (8 * (sampling[0] & 15)))
    restart_count = (mcu_count - 1) // restart_interval if restart_interval else 0
    if b"".join(_RESTART_MARKER.findall(scan.scan_data)) != bytes(0xD0 + i % 8 for i in range(restart_count)):
        return False
    # libjpeg fills a scan that ends early with grey once it finds the end marker. With only its 8 bytes of read-ahead
    # in place of that marker, it reports the truncation as an OSError.
    image = Image.open(io.BytesIO(content[:-2] + b"\xff\0" * 8), formats=("JPEG",))
    image.draft(None, (1, 1))
    image.load()
    return True


def _iterate_jpeg_segments(content: bytes) -> Iterator[_Segment]:
    """Yield each segment. Raise ValueError unless allowed segments fill the file up to a final end marker."""
    offset = 2
    while content[offset : offset + 3] != b"\xff\xd9":
        prefix, marker, length = struct.unpack_from(">BBH", content, offset)
        if prefix != 0xFF or marker not in _ALLOWED_MARKERS or length < 2:
            raise ValueError(f"invalid JPEG segment at offset {offset}")
        end = offset + 2 + length
        scan_end = match.start() if marker == _SOS and (match := _SCAN_END.search(content, end)) else end
        yield _Segment(marker, content[offset + 4 : end], content[end:scan_end])
        offset = scan_end


def _is_progression_complete(scans: list[_Segment], component_ids: bytes) -> bool:
    """Return whether `scans` deliver the least significant bit of all 64 coefficients of every component."""
    coefficients = {
        (component_id, index)
        for _, header, _ in scans
        if not header[-1] & 15
        for component_id in header[1:-3:2]
        for index in range(header[-3], header[-2] + 1)
    }
    return len(coefficients) == 64 * len(component_ids) and not any(_RESTART_MARKER.search(s.scan_data) for s in scans)


def _is_conformant_png(content: bytes) -> bool:
    """Accept non-interlaced greyscale or RGB with valid checksums and exactly the declared amount of pixel data."""
    offset, chunk_types, pixel_chunks = 8, [], []
    while offset < len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        end = offset + 8 + length
        if struct.unpack_from(">I", content, end) != (zlib.crc32(content[offset + 4 : end]),):
            return False
        chunk_types.append(chunk_type)
        if chunk_type == b"IDAT":
            pixel_chunks.append(content[offset + 8 : end])
        offset = end + 4
    width, height, pixel_format = struct.unpack_from(">II5s", content, 16)
    channel_count = {b"\x08\0\0\0\0": 1, b"\x08\2\0\0\0": 3}.get(pixel_format)
    if not channel_count or not _PNG_CHUNK_ORDER.fullmatch(b"".join(chunk_types)):
        return False
    expected_size, stream = height * (1 + width * channel_count), zlib.decompressobj()
    actual_size = len(stream.decompress(b"".join(pixel_chunks), expected_size + 1))
    return actual_size == expected_size and stream.eof and not stream.unused_data
