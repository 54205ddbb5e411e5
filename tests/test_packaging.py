import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = {"fastda": "fastda", "kernels": "fastda/kernels", "pipelines": "fastda/pipelines"}


@pytest.mark.slow
@pytest.mark.parametrize("has_symlinks", [True, False])  # a checkout on Windows may have none
def test_wheel_contains_every_source_file_under_fastda(has_symlinks, tmp_path):
    expected = []
    for name, prefix in SOURCE_DIRECTORIES.items():
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        files = (path for path in (tmp_path / name).rglob("*") if path.is_file())
        expected += [f"{prefix}/{path.relative_to(tmp_path / name).as_posix()}" for path in files]
    if not has_symlinks:
        for name in ("kernels", "pipelines"):
            (tmp_path / "fastda" / name).unlink()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(expected)
