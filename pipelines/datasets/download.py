"""Downloads and extracts published files. A file gets its final name only once its checksum is verified."""

import tarfile
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tqdm import tqdm

from fastda.errors import UserError

TIMEOUT = 30  # read timeout, in seconds


class Remote(NamedTuple):
    path: str  # relative to the data root, like `directory` and `alternative_path`
    url: str
    md5: str  # the published checksum
    directory: str | None = None  # the directory to extract, if the file is a tar archive
    skip: tuple[str, ...] = ()  # filenames in `directory` that are not extracted
    alternative_path: str | None = None  # another format of the same data that the reader accepts


def find_missing_files(root: Path, remotes: Sequence[Remote]) -> list[Remote]:
    """Return the `remotes` that are absent from `root`. Existing files are not verified."""
    return [
        remote for remote in remotes if not _any_exists(root, remote.path, remote.directory, remote.alternative_path)
    ]


def ensure_downloaded(root: Path, remotes: Sequence[Remote]) -> None:
    """Download and extract the `remotes` that are absent from `root`."""
    pending = find_missing_files(root, remotes)
    for index, remote in enumerate(pending):
        try:
            _download_file(remote, root / remote.path)
        except (OSError, ValueError) as error:  # a wrong checksum is a ValueError
            instructions = "; ".join(f"{remote.url} as {root / remote.path}" for remote in pending[index:])
            raise UserError(f"the download failed ({error}); try again, or save {instructions}") from None
    for remote in remotes:
        if remote.directory and not _any_exists(root, remote.directory, remote.alternative_path):
            _extract_archive(root / remote.path, root / remote.directory, remote.skip)


def _any_exists(root: Path, *paths: str | None) -> bool:
    return any(path and (root / path).exists() for path in paths)


def _download_file(remote: Remote, path: Path) -> None:
    import pooch

    headers = {"User-Agent": "fastda", "Accept-Encoding": "identity"}
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 18, timeout=TIMEOUT, headers=headers)
    pooch.retrieve(remote.url, f"md5:{remote.md5}", path.name, path.parent, downloader=downloader)
    path.chmod(path.parent.stat().st_mode & 0o666)  # pooch sets mode 0600, but a data root may be shared


def _extract_archive(archive: Path, directory: Path, excluded: tuple[str, ...]) -> None:
    """Atomically extract the regular files under `directory`. pooch's extractor is not atomic and accepts links."""

    def should_extract(member: tarfile.TarInfo) -> bool:
        name = PurePosixPath(member.name.replace("\\", "/"))
        return (
            member.isfile()
            and name.parts[:1] == (directory.name,)
            and ".." not in name.parts
            and name.name not in excluded
        )

    try:
        with (
            tempfile.TemporaryDirectory(dir=directory.parent, prefix=".partial") as staging_directory,
            tarfile.open(archive) as tar,
        ):
            members = tqdm(tar, f"extracting {archive.name}", unit=" files", delay=1, leave=False, disable=None)
            tar.extractall(staging_directory, filter(should_extract, members), filter="data")
            Path(staging_directory, directory.name).rename(directory)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        if not directory.exists():  # another process may have extracted it concurrently
            raise UserError(f"cannot extract {directory.name}/ from {archive}: {error}") from None
