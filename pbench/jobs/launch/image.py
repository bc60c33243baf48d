"""Names and builds the image of this code. A checkout and the wheel that is made of it give the same image.

It is built from a base and from the wheels of its packages, each of which is an image of its own.
"""

import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory, TemporaryFile
from typing import TYPE_CHECKING

from packaging.markers import Marker

from pbench._bundled import BUNDLED
from pbench.errors import Refusal
from pbench.files import to_json
from pbench.jobs.launch.engine import architecture, engine, image_id
from pbench.store.provenance import DISTRIBUTION, STAMP_NAME, current_provenance
from pbench.text import last_lines

if TYPE_CHECKING:
    from docker import DockerClient

OnStep = Callable[[str], None]  # is told of each slow step as it begins
Files = dict[str, bytes]  # by their paths

DOCKERFILE = BUNDLED / "docker/Dockerfile"
REQUIREMENTS = BUNDLED / "docker/requirements.txt"
_PROJECT_FILE = BUNDLED / "pyproject.toml"  # only a checkout has it

_GLIBC_MINOR = 36  # both bases have 2.36
_SUITE = "bookworm"
_DEBOOTSTRAP_OPTIONS = ("--variant=minbase", "--include=python3,python3-pip,ca-certificates")
# These would tell of the machine, the mirror or the moment that the base was made, or no run reads them.
_LEFT_OUT = (
    *("etc/apt/sources.list", "etc/hostname", "etc/machine-id", "etc/resolv.conf"),
    *("dev/", "proc/", "sys/", "var/cache/", "var/lib/apt/lists/", "var/log/"),
    *("usr/share/info/", "usr/share/locale/", "usr/share/man/"),
)


@dataclass(frozen=True)
class Base:
    name: str  # as runs record it
    source: str  # as the engine knows it
    python: str


def pinned_base() -> Base:
    """Returns the Dockerfile's base. A mirror can stand in for the registry, since the digest fixes the content."""
    pinned = re.search(r"^ARG BASE=(python:(\d+\.\d+)\S+)", DOCKERFILE.read_text(), re.MULTILINE)
    assert pinned is not None
    mirror = os.environ.get("PBENCH_REGISTRY", "").rstrip("/")
    return Base(pinned[1], f"{mirror}/{pinned[1]}" if mirror else pinned[1], pinned[2])


_RECIPE_HASH = hashlib.sha256(repr((_DEBOOTSTRAP_OPTIONS, _LEFT_OUT)).encode()).hexdigest()
_OFFLINE_NAME = f"pbench-base:{_SUITE}-{_RECIPE_HASH[:12]}"
OFFLINE_BASE = Base(_OFFLINE_NAME, _OFFLINE_NAME, python="3.11")


@dataclass(frozen=True)
class Wheels:
    """This machine's pip downloads the image's packages, so that its mirror, proxy and CAs never enter a build."""

    python: str  # such as "3.12"
    machine: str  # such as "x86_64"

    @property
    def name(self) -> str:
        """Returns the name of the image that holds the wheels."""
        digest = hashlib.sha256("\n".join(self.requirements()).encode()).hexdigest()
        return f"pbench-wheels:{self.python}-{self.machine}-{digest[:12]}"

    @property
    def platforms(self) -> list[str]:
        versions = [*(f"_2_{minor}" for minor in range(_GLIBC_MINOR, 4, -1)), "2014", "2010", "1"]
        return [f"manylinux{version}_{self.machine}" for version in versions]

    def requirements(self) -> list[str]:
        """Returns the hashed requirements whose markers hold in the image. pip would judge them by this machine."""
        in_image = {
            "implementation_name": "cpython",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": f"{self.python}.0",
            "python_version": self.python,
            "sys_platform": "linux",
        }
        chosen = []
        for line in REQUIREMENTS.read_text().replace("\\\n", "").splitlines():
            requirement, *hashes = map(str.strip, line.split("--hash="))
            pin, _, marker = map(str.strip, requirement.partition(";"))
            if not marker or Marker(marker).evaluate(in_image):
                chosen.append(" --hash=".join([pin, *hashes]))
        return chosen

    def download(self, client: "DockerClient") -> None:
        with TemporaryDirectory(prefix="pbench-wheels-") as folder:
            wanted, wheels = Path(folder, "requirements.txt"), Path(folder, "wheels")
            wanted.write_text("\n".join(self.requirements()))
            _run(
                "download the image's packages",
                *(sys.executable, "-P", "-m", "pip", "download", "--quiet", "--disable-pip-version-check"),
                *("--no-deps", "--require-hashes", "--only-binary=:all:", "--python-version", self.python),
                *(f"--platform={platform}" for platform in self.platforms),
                *("--requirement", wanted, "--dest", wheels),
            )
            _import_as_image(client, wheels, self.name)


def build_image(offline: bool = False, progress: OnStep = lambda step: None, *, fresh: bool = False) -> str:
    """Builds the image and returns its name. With `fresh`, no layer of an earlier build is reused."""
    with engine() as client:
        return _build(client, OFFLINE_BASE if offline else pinned_base(), progress, fresh)


def ensure_image(progress: OnStep = lambda step: None) -> str:
    """Returns the name of this code's image, on either base, and builds it first if the engine has neither."""
    bases = pinned_base(), OFFLINE_BASE
    with engine() as client:
        for name in (image_name(base.name) for base in bases):
            if image_id(client, name):
                return name
        present = [base for base in bases if image_id(client, base.source)]
        return _build(client, (present or bases)[0], progress, fresh=False)


def image_name(base: str) -> str:
    """Returns the name of this code's image on that base, built or not. It holds a hash of all that goes in."""
    digest = hashlib.sha256(base.encode())
    for path, content in app_files().items():
        digest.update(f"\0{path}\0{len(content)}\0".encode() + content)
    return f"pbench:{_version()}-{digest.hexdigest()[:12]}"


def app_files() -> Files:
    """Returns the files of an installed wheel of this code, which include the Dockerfile and the requirements."""
    version = _version()
    record = f"Metadata-Version: 2.1\nName: {DISTRIBUTION}\nVersion: {version}\n"
    files = {f"{DISTRIBUTION.replace('-', '_')}-{version}.dist-info/METADATA": record.encode()}
    for source, target in _sources():
        files |= {str(Path(target, path.relative_to(source))): path.read_bytes() for path in _files_at(source)}
    return dict(sorted(files.items()))


def install_app(folder: Path, base: str, commit: str) -> None:
    """Writes pbench's files into an image that is being built, with the stamp that its runs take their provenance from.

    The Dockerfile calls this, so the stamp is the same whoever starts the build. `commit` is empty if it is not known.
    """
    for path, content in (app_files() | {STAMP_NAME: to_json([image_name(base), base, commit])}).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _version() -> str:
    if _PROJECT_FILE.exists():  # in a `docker build` of a clone, the package is not installed
        return str(tomllib.loads(_PROJECT_FILE.read_text())["project"]["version"])
    return metadata.version(DISTRIBUTION)


def _sources() -> Iterator[tuple[Path, str]]:
    """Yields each file or folder that goes into the wheel, with its path there."""
    for package in ("pbench", "pbench_tui"):
        spec = find_spec(package)
        assert spec is not None
        yield Path(spec.origin or "").parent, package
    if _PROJECT_FILE.exists():
        wheel = tomllib.loads(_PROJECT_FILE.read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
        yield from ((BUNDLED / source, target) for source, target in wheel["force-include"].items())


def _files_at(source: Path) -> Iterator[Path]:
    """Yields the files at or under `source`, except for hidden ones, since a `.env` would hold keys."""
    for path in (source, *source.rglob("*")):
        hidden = any(part.startswith(".") or part == "__pycache__" for part in path.relative_to(source).parts)
        if path.is_file() and not hidden:
            yield path


def _build(client: "DockerClient", base: Base, progress: OnStep, fresh: bool) -> str:
    name, commit = image_name(base.name), current_provenance().described_commit
    context = _build_context()  # now, because the source may be edited during the slow steps
    wheels = Wheels(base.python, architecture(client))
    try:
        if not image_id(client, base.source):
            get_base = _make_offline_base if base == OFFLINE_BASE else _pull
            get_base(client, base, progress)
        if first := not image_id(client, wheels.name):
            progress(f"Downloading {len(wheels.requirements())} packages")
            wheels.download(client)
    except OSError as error:
        if not error.errno:  # the SDK's errors are OSErrors too, and `engine` words them
            raise
        raise Refusal(f"Could not build the image: {error}.") from None
    progress(f"Building {name}" + (", which takes a few minutes this once" if first or fresh else ""))
    _forget_credentials(client)
    output = ""
    for event in client.api.build(
        fileobj=context,
        custom_context=True,
        dockerfile="docker/Dockerfile",
        tag=name,
        buildargs={"BASE": base.source, "BASE_NAME": base.name, "WHEELS": wheels.name, "COMMIT": commit},
        network_mode="none",
        use_config_proxy=False,
        nocache=fresh,
        forcerm=True,
        rm=True,
        decode=True,
    ):
        output += re.sub(r"\x1b\[\d+m", "", event.get("stream", "") + event.get("error", ""))
        if "error" in event:
            raise Refusal(f"Could not build the image:\n{last_lines(output)}")
    return name


def _build_context() -> io.BytesIO:
    """Returns a tar of what the Dockerfile reads, with no owner, mode or time of this machine's."""
    files = app_files() | {f"docker/{path.name}": path.read_bytes() for path in (DOCKERFILE, REQUIREMENTS)}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    packed.seek(0)
    return packed


def _make_offline_base(client: "DockerClient", base: Base, progress: OnStep) -> None:
    """Makes a base that needs no image registry: Debian and its Python, by debootstrap."""
    debootstrap = shutil.which("debootstrap") or shutil.which("debootstrap", path="/usr/sbin")
    if not debootstrap:
        raise Refusal("The offline base is made with debootstrap, which is not installed (apt install debootstrap).")
    if os.geteuid():
        raise Refusal("debootstrap needs root. Run this once with sudo; later builds reuse the base, and need none.")
    progress("Making the base with debootstrap, which takes a few minutes, once")
    # /tmp is often mounted without the devices and programs that debootstrap needs.
    with TemporaryDirectory(dir="/var/tmp", prefix="pbench-base-") as folder:
        root = Path(folder, "root")
        _run("make the base", debootstrap, *_DEBOOTSTRAP_OPTIONS, _SUITE, root, *filter(None, [debian_mirror()]))
        _import_as_image(client, root, base.name)


def debian_mirror() -> str | None:
    """Returns PBENCH_DEBIAN_MIRROR, or else the mirror of this machine's apt. None leaves the choice to debootstrap."""
    if mirror := os.environ.get("PBENCH_DEBIAN_MIRROR"):
        return mirror
    if not shutil.which("apt-get"):
        return None
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian", f"Codename: {_SUITE}"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout.split()
    # debootstrap knows none of apt's other schemes, and a password must not become an argument.
    return next((uri for uri in listed if uri.startswith(("http:", "https:", "file:")) and "@" not in uri), None)


def _pull(client: "DockerClient", base: Base, progress: OnStep) -> None:
    """Pulls the base with the user's credentials, which a mirror may need."""
    from docker.errors import APIError, DockerException

    progress(f"Pulling the base, {base.source.partition('@')[0]}")
    try:
        try:
            with warnings.catch_warnings(action="ignore"):  # the SDK warns of a missing credential helper
                events = client.api.pull(base.source, stream=True, decode=True)
        except APIError:
            raise
        except (DockerException, ValueError):  # the credential helper is missing or broken, and the base is public
            _forget_credentials(client)
            events = client.api.pull(base.source, stream=True, decode=True)
        failure = next((event["error"] for event in events if "error" in event), None)
    except APIError as error:
        failure = error.explanation or str(error)
    if failure:
        raise Refusal(
            f"The image is not built, and its base cannot be pulled ({failure}). "
            "With no image registry, build it with `make image-offline` (`pbench image build --offline`)."
        )


def _forget_credentials(client: "DockerClient") -> None:
    """Keeps the SDK from running the user's credential helpers, as it does for any build. A missing one would raise."""
    with NamedTemporaryFile(buffering=0) as config:
        config.write(b'{"auths": {"docker.io": {}}}')  # given no entry at all, the SDK reads the user's file again
        client.api.reload_config(config.name)


def _import_as_image(client: "DockerClient", root: Path, name: str) -> None:
    def unless_left_out(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        path = entry.name.removeprefix("./")
        return None if path.startswith(_LEFT_OUT) or path.endswith("/__pycache__") else entry

    with TemporaryFile(dir=root.parent) as packed:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(root, ".", filter=unless_left_out)
        packed.seek(0)
        client.api.import_image_from_data(packed, name)  # Podman ignores a tag that is given apart


def _run(purpose: str, *command: str | Path) -> None:
    """Runs a program, whose output is shown only if it fails. `purpose` completes "Could not …"."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        try:
            output = child.communicate()[0]
        except BaseException:
            child.terminate()  # and not killed, because debootstrap has mounts to undo
            child.communicate()
            raise
    if child.returncode:
        raise Refusal(f"Could not {purpose}:\n{last_lines(output.decode(errors='replace'))}")


if __name__ == "__main__":
    install_app(Path(sys.argv[1]), *sys.argv[2:])
