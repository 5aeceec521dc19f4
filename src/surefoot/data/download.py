"""Downloads the missing files of a data set, with checksums and atomic writes."""

import gzip
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from surefoot.errors import SurefootError
from surefoot.io.atomic import write_bytes
from surefoot.progress import create_progress_bar, log

TIMEOUT_S = (5, 30)  # The connect timeout and the read timeout.


@dataclass(frozen=True)
class Archive:
    """A `.gz` archive of one file, or a `.tar.gz` archive of several.

    Attributes:
        url: The download URL.
        md5: The archive's MD5 checksum, in hexadecimal.
        files: The size in bytes of each file to extract, by name.
    """

    url: str
    md5: str
    files: dict[str, int]

    @property
    def name(self) -> str:
        """The archive's file name."""
        return PurePosixPath(self.url).name


def ensure_downloaded(archives: Sequence[Archive], directory: Path) -> None:
    """Download and extract each archive that has a missing or truncated file.

    Args:
        archives: The archives of a data set.
        directory: The destination of the files. A valid archive in it is not downloaded again.

    Raises:
        SurefootError: If a download fails or has a wrong checksum.
    """
    if not _list_file_errors(archives, directory):
        return
    directory.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(directory / ".lock"),
        tempfile.TemporaryDirectory(dir=directory, prefix=".") as temporary_directory,
    ):
        for archive in archives:
            if not _list_file_errors([archive], directory):
                continue
            try:
                archive_file = _fetch_archive(archive, directory, Path(temporary_directory))
                _extract_archive(archive, archive_file, directory)
            except (OSError, ValueError) as error:
                urls = [other.url for other in archives if _list_file_errors([other], directory)]
                raise SurefootError(
                    f"In {directory}: {', '.join(_list_file_errors(archives, directory))}. "
                    f"Downloading {archive.name} failed ({_describe_error(error)}). Put these "
                    "archives or their contents in that directory, or set data_dir to their "
                    f"location: {' '.join(urls)}"
                ) from error


def _list_file_errors(archives: Sequence[Archive], directory: Path) -> list[str]:
    """Describe each file that is missing from `directory` or has the wrong size."""
    errors = []
    for archive in archives:
        for name, expected_size in archive.files.items():
            file = directory / name
            if not file.exists():
                errors.append(f"{name} is missing")
                continue
            size = file.stat().st_size
            if size != expected_size:
                errors.append(f"{name} has {size:,} of {expected_size:,} bytes")
    return errors


def _fetch_archive(archive: Archive, directory: Path, temporary_directory: Path) -> Path:
    """Return a valid local copy, or else download one. Raise ValueError for a wrong checksum."""
    import pooch  # Slow to import.

    local_file = directory / archive.name
    if local_file.exists() and pooch.file_hash(local_file, "md5") == archive.md5:
        return local_file
    log.info(f"Downloading {archive.url}")
    file = temporary_directory / archive.name
    with create_progress_bar(archive.name, total=1, unit="B", unit_scale=True) as progress_bar:
        download = pooch.HTTPDownloader(progress_bar, chunk_size=2**16, timeout=TIMEOUT_S)
        download(archive.url, str(file), None)
    if pooch.file_hash(file, "md5") != archive.md5:
        raise ValueError(archive.name)
    return file


def _extract_archive(archive: Archive, archive_file: Path, directory: Path) -> None:
    """Extract only the expected files, ignoring the directories in their paths."""
    if not archive.name.endswith(".tar.gz"):
        (name,) = archive.files
        write_bytes(directory / name, gzip.decompress(archive_file.read_bytes()))
        return
    with tarfile.open(archive_file) as tar:
        for member in tar:
            name = PurePosixPath(member.name).name
            content = tar.extractfile(member) if name in archive.files else None
            if content:
                write_bytes(directory / name, content.read())


def _describe_error(error: Exception) -> str:
    if type(error) is ValueError:  # Its subclasses, such as an invalid URL, have other causes.
        return "its checksum is wrong"
    return getattr(error, "strerror", None) or type(error).__name__
