"""Detects image files and opens those in a supported format."""

import functools
import os
import re
from typing import BinaryIO

from PIL import Image, PngImagePlugin

from fastda.errors import UserError

# Formats that Pillow decodes in-process. Its EPS plugin runs Ghostscript, and its IPTC plugin may delegate to it.
# TGA, IM and PCD have no signature, so they are tried last.
FORMATS = (
    *("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000", "PSD", "QOI", "DDS", "ICO", "ICNS"),
    *("SGI", "SUN", "PCX", "DCX", "XBM", "XPM", "BLP", "FITS", "FTEX", "MSP", "PIXAR", "XVTHUMB", "MCIDAS", "DIB"),
    *("CUR", "FLI", "GBR", "TGA", "IM", "PCD"),
)
_SUPPORTED_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .bmp .dib .tif .tiff .gif .ppm .pgm .pbm .pnm .pfm .avif .avifs .heic "
    ".heics .heif .heifs .hif .jp2 .j2k .j2c .jpc .jpf .jpx .psd .qoi .dds .icns .sgi .pcx .dcx .xbm .xpm "
    ".blp .fits .tga"
)
_RAW_SUFFIXES = ".dng .cr2 .cr3 .crw .nef .nrw .arw .sr2 .orf .rw2 .raf .pef .srw .x3f .3fr .iiq .raw"
# Unsupported formats count as images so that the scan reports them instead of silently omitting them.
_UNSUPPORTED_SUFFIXES = ".svg .svgz .eps .ai .wmf .emf .jxl .jxr .wdp .bpg .exr .pam .xcf .psb .dcm .dicom .nii .nii.gz"
SUFFIXES = (*_SUPPORTED_SUFFIXES.split(), *_RAW_SUFFIXES.split(), *_UNSUPPORTED_SUFFIXES.split())
# Non-image formats also use these suffixes: .pcd for point clouds and .gbr for circuit boards.
_AMBIGUOUS_SUFFIXES = ".ico .cur .ras .rgb .rgba .bw .fit .im .pcd .msp .pxr .gbr .fli .flc .ftc .ftu .icb .vda .vst"
_HEIF_SIGNATURE = rb"....ftyp(?:hei[cxms]|hev[cxms]|m[is]f1)"
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|P[1-6]\s+(?:#|\d+\s+\d+\s)|8BPS\0"
    rb"|qoif|DDS \x7c|\0\0\0\x0c(?:jP  |JXL )|\xff\x4f\xff\x51|v/1\x01|#\?RADIANCE|.{128}DICM|....ftypavi[fs]|"
    + _HEIF_SIGNATURE,
    re.DOTALL,
)
_MAX_PNG_CHUNK_BYTES = 64 << 20  # Pillow's default of 1 MB is too small for some editors' metadata


def is_image_file(path: str | os.PathLike[str]) -> bool:
    """Return whether the extension or signature of `path` is that of an image format, supported or not."""
    name = os.fspath(path).lower()
    if name.endswith(SUFFIXES):
        return True
    try:
        if not os.path.isfile(path):  # a pipe would block
            return False
        with open(path, "rb") as file:
            return bool(
                _SIGNATURE.match(file.read(132))
                or (os.path.splitext(name)[1] in _AMBIGUOUS_SUFFIXES.split() and open_image(file))
            )
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def open_image(file: BinaryIO) -> Image.Image:
    """Open `file` lazily, reading only its header."""
    file.seek(0)
    header, suffix = file.read(12), os.path.splitext(str(getattr(file, "name", "")))[1].lower()
    if header.startswith((b"II", b"MM")) and suffix in _RAW_SUFFIXES.split():  # TIFF decoding returns the preview
        raise UserError("a camera's raw file; export it as JPEG or PNG")
    is_heif = re.match(_HEIF_SIGNATURE, header, re.DOTALL)
    return Image.open(file, formats=_register_heif_formats() if is_heif else _get_pillow_formats())


@functools.cache
def _get_pillow_formats() -> tuple[str, ...]:
    Image.init()
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, _MAX_PNG_CHUNK_BYTES)
    return tuple(name for name in FORMATS if name in Image.OPEN)


@functools.cache
def _register_heif_formats() -> tuple[str, ...]:
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)  # otherwise the scan decodes the thumbnail
    return (*(name for name in _get_pillow_formats() if name == "AVIF"), "HEIF")  # the two share some signatures
