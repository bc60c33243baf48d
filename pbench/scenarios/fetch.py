"""Gets the official scenarios and wording, from the web or from a clone of the authors' repository."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import httpx
from filelock import lock_descriptor
from msgspec import Struct

from pbench.config import official_wording
from pbench.errors import Refusal
from pbench.files import file_sha256
from pbench.scenarios.manifest import Manifest, OfficialFile, load_manifest
from pbench.scenarios.read import LFS_POINTER
from pbench.scenarios.wording import extract_wording, load_wording

RETRY_DELAYS = (0.5, 1.0, 2.0)  # seconds; any progress starts them again
_LONGEST_DELAY = 60
_OUTAGES_BEFORE_GIVING_UP = 2  # one might be a single bad file, or one of the two hosts
_CHUNK_BYTES = 1 << 20
_MISMATCH = "its hash is not the official one."


class Unavailable(Exception):
    """A file cannot be had. The message says why and what to do, and leaves the file unnamed."""


class Clone:
    """Reads the official files from a clone of the authors' repository."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder = folder
        self.mismatch = f"{_MISMATCH} Run `git checkout {manifest.commit}` in {folder}, with no local changes."

    def chunks(self, file: OfficialFile, start: int) -> Iterator[bytes]:
        """Yields the file's bytes from `start` on, or raises `Unavailable`."""
        try:
            with (self._folder / file.path).open("rb") as source:
                if source.peek().startswith(LFS_POINTER):
                    raise Unavailable(f"a Git LFS pointer, not the data. Run `git lfs pull` in {self._folder}.")
                source.seek(start)
                while chunk := source.read(_CHUNK_BYTES):
                    yield chunk
        except FileNotFoundError:
            raise Unavailable(f"missing from {self._folder}. Name the top folder of a whole clone.") from None
        except OSError as error:
            raise Unavailable(f"unreadable in {self._folder} ({error.strerror}). Check its permissions.") from None


class _Interruption(Exception):
    """A request failed in a way that the next may not."""

    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.delay = min(int(retry_after), _LONGEST_DELAY) if retry_after.isdecimal() else 0


class Web:
    """Downloads the official files from GitHub at the pinned commit, or from the mirror in PBENCH_DATA_URL."""

    mismatch = f"{_MISMATCH} A proxy or a mirror may have changed it; try another network, or `--from` with a clone."

    def __init__(self, manifest: Manifest, on_note: Callable[[str], None]) -> None:
        self._manifest = manifest
        self._on_note = on_note
        self._mirror = _mirror()
        self._outages = 0
        try:
            # Ranges count the bytes as they are sent, so these must not be compressed.
            self._client = httpx.Client(
                headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=httpx.Timeout(30, connect=10)
            )
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            # Its text may quote a proxy's password.
            raise Refusal(
                f"Downloads cannot be set up ({type(error).__name__}). "
                "Check HTTPS_PROXY, ALL_PROXY, SSL_CERT_FILE and SSL_CERT_DIR."
            ) from None

    def url(self, file: OfficialFile) -> httpx.URL:
        in_lfs = file in self._manifest.scenario_files
        host = "https://media.githubusercontent.com/media" if in_lfs else "https://raw.githubusercontent.com"
        base = self._mirror or f"{host}/{self._manifest.repository}/{self._manifest.commit}"
        return httpx.URL(f"{base}/{quote(file.path)}")

    def chunks(self, file: OfficialFile, start: int) -> Iterator[bytes]:
        if self._outages >= _OUTAGES_BEFORE_GIVING_UP:
            raise Unavailable("not tried, since the downloads before kept failing.")
        url, delays = self.url(file), list(RETRY_DELAYS)
        while start < file.size:
            try:
                for chunk in self._request(url, start):
                    start += len(chunk)
                    delays, self._outages = list(RETRY_DELAYS), 0
                    yield chunk
                return
            except _Interruption as interruption:
                if not delays:
                    self._outages += 1
                    raise Unavailable(
                        f"{url.host} kept failing ({interruption}). Check the network, HTTPS_PROXY and "
                        "SSL_CERT_FILE, or use `--from` with a clone."
                    ) from None
                delay = max(delays.pop(0), interruption.delay)
                self._on_note(f"{url.host}: {interruption}. Trying again in {delay:g} s.")
                time.sleep(delay)

    def close(self) -> None:
        self._client.close()

    def _request(self, url: httpx.URL, start: int) -> Iterator[bytes]:
        try:
            with self._client.stream("GET", url, headers={"Range": f"bytes={start}-"} if start else {}) as response:
                status = response.status_code
                if status in (408, 429) or response.is_server_error:
                    raise _Interruption(f"HTTP {status}", response.headers.get("Retry-After", ""))
                if not response.is_success:
                    raise Unavailable(
                        f"{url.host} answered HTTP {status}. Use `--from` with a clone, or check PBENCH_DATA_URL."
                    )
                unwanted = 0 if status == httpx.codes.PARTIAL_CONTENT else start  # a server may ignore the range
                for chunk in response.iter_bytes():
                    if len(chunk) > unwanted:
                        yield chunk[unwanted:]
                    unwanted = max(0, unwanted - len(chunk))
        except httpx.RequestError as error:
            raise _Interruption(str(error).rstrip(".") or type(error).__name__) from None


def _mirror() -> str:
    mirror = os.environ.get("PBENCH_DATA_URL", "").rstrip("/")
    try:
        url = httpx.URL(mirror)
        if not mirror or (url.scheme in ("http", "https") and url.host):
            return mirror
    except httpx.InvalidURL:
        pass
    raise Refusal("PBENCH_DATA_URL is not a web address. Start it with https:// or http://, or unset it.")


class FetchReport(Struct, kw_only=True):
    has_wording: bool = False
    verified_files: int = 0  # scenario files in place, whether fetched now or before
    wanted_files: int = 0
    problems: dict[str, list[str]] = {}  # the files that each reason kept away

    @property
    def complete(self) -> bool:
        return not self.problems


def fetch_official(
    data_dir: Path,
    *,
    scenarios: bool,
    wording: bool,
    clone: Path | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    on_note: Callable[[str], None] = lambda note: None,
) -> FetchReport:
    """Fetches what is missing or wrong, from `clone` or else the web. `on_progress` counts the scenarios' bytes."""
    manifest = load_manifest()
    files = manifest.scenario_files if scenarios else ()
    report = FetchReport(wanted_files=len(files))
    total, done = sum(file.size for file in files), 0

    def show_progress(size: int) -> None:
        on_progress(done + size, total)

    with ExitStack() as held:
        origin = Clone(clone, manifest) if clone else held.enter_context(closing(Web(manifest, on_note)))
        _lock(data_dir, held, on_note)
        try:
            if wording:
                with _noting_failure(report, "the wording"):
                    _fetch_wording(origin, manifest, data_dir, on_note)
                    report.has_wording = True
            for file in files:
                with _noting_failure(report, file.path):
                    target = file.location(data_dir)
                    if not _verifies(target, file):
                        _install(_download(origin, file, target, show_progress), target, on_note)
                    report.verified_files += 1
                    done += file.size
                show_progress(0)
        except OSError as error:
            reason = f"cannot be written ({error.strerror}). Make room or allow writing there, or use --data-dir."
            report.problems[reason] = [str(error.filename or data_dir)]
    return report


def _lock(data_dir: Path, held: ExitStack, on_note: Callable[[str], None]) -> None:
    """Lets one process at a time fetch into the folder, since the tasks of a cluster job may all try at once."""
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        lock = held.enter_context((data_dir / ".fetch.lock").open("a"))
    except OSError as error:
        raise Refusal(f"{data_dir} cannot be written ({error.strerror}). Name another with --data-dir.") from None
    with suppress(OSError):  # some network file systems have no locks; the hashes still guard the result
        if not lock_descriptor(lock.fileno(), blocking=False):
            on_note(f"Waiting for another fetch into {data_dir}.")
            lock_descriptor(lock.fileno())


@contextmanager
def _noting_failure(report: FetchReport, name: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as reason:
        report.problems.setdefault(str(reason), []).append(name)


def _fetch_wording(origin: Clone | Web, manifest: Manifest, data_dir: Path, on_note: Callable[[str], None]) -> None:
    try:
        load_wording("official", data_dir)
    except Refusal:
        sources = {file.path: _source_code(origin, file) for file in manifest.wording_files}
        try:
            wording = extract_wording(sources, manifest)
        except ValueError as error:
            raise Unavailable(f"{error}. The manifest does not fit these files.") from None
        target = official_wording(data_dir)
        _partial(target).write_text(json.dumps(wording.templates(), indent=1) + "\n")
        _install(_partial(target), target, on_note)


def _source_code(origin: Clone | Web, file: OfficialFile) -> bytes:
    """Returns one of the authors' source files, verified. It is never written to disk."""
    code = b""
    try:
        for chunk in origin.chunks(file, 0):
            code += chunk
            if len(code) > 2 * file.size:
                break
    except Unavailable as reason:
        raise Unavailable(f"{file.path}: {reason}") from None
    for candidate in (code, code.replace(b"\r\n", b"\n")):  # Git on Windows changes the line ends
        if hashlib.sha256(candidate).hexdigest() == file.sha256:
            return candidate
    raise Unavailable(f"{file.path}: {origin.mismatch}")


def _download(origin: Clone | Web, file: OfficialFile, target: Path, on_size: Callable[[int], None]) -> Path:
    """Completes the partial file beside `target`, and returns it verified."""
    partial = _partial(target)
    start = partial.stat().st_size if partial.exists() else 0
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("ab") as sink:
            for chunk in origin.chunks(file, start):
                sink.write(chunk)
                on_size(min(sink.tell(), file.size))
                if sink.tell() > file.size:
                    break
    except Unavailable:
        if not partial.stat().st_size:
            _discard(partial)
        raise
    if _verifies(partial, file):
        return partial
    _discard(partial)
    if start:  # the fault may have been in the earlier part
        return _download(origin, file, target, on_size)
    raise Unavailable(origin.mismatch)


def _discard(partial: Path) -> None:
    partial.unlink()
    with suppress(OSError):  # it stops at the first folder that holds anything, at the latest the lock's
        os.removedirs(partial.parent)


def _install(partial: Path, target: Path, on_note: Callable[[str], None]) -> None:
    with partial.open("ab") as written:
        os.fsync(written.fileno())
    if target.exists():  # it may hold someone's edits
        digest = file_sha256(target)[:8]
        kept = target.replace(target.with_name(f"{target.name}.{digest}.replaced"))
        on_note(f"{target} was not the official file. It is kept as {kept.name}.")
    partial.replace(target)


def _partial(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def _verifies(path: Path, file: OfficialFile) -> bool:
    return file.has_size_of(path) and file_sha256(path) == file.sha256
