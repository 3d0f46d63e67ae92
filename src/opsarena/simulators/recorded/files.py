"""Which files hold a user's records, and whether they are still what they were."""

import hashlib
from pathlib import Path

from opsarena.errors import UsageError

SUFFIXES = (".csv", ".tsv")
LARGEST = 2 * 2**30  # bytes in all


def stem(path: Path) -> str:
    """`web.1.csv.gz` is `web.1`."""
    return _unzipped(path).stem


def tables_in(name: str) -> list[Path]:
    """The file itself, or else the CSV files in the folder."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return [path]
    found = [each for each in sorted(path.iterdir()) if _unzipped(each).suffix.lower() in SUFFIXES]
    if not (found := [each for each in found if not each.name.startswith((".", "~$"))]):
        raise UsageError(f"{name} holds no {' or '.join(SUFFIXES)} files.")
    return found


def fingerprint(*names: str | None) -> str:
    """It follows the files' contents, and the names of those in a folder, but not where they are."""
    digest, size = hashlib.sha256(), 0
    try:
        for name in filter(None, names):
            for path in tables_in(name):
                if (size := size + path.stat().st_size) > LARGEST:
                    raise UsageError(f"{name} is larger than the limit of {LARGEST // 2**30} GB. Export less.")
                with path.open("rb") as file:
                    digest.update(bytes(path.relative_to(Path(name).expanduser())))
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return f"sha256-{digest.hexdigest()[:16]}"


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path
