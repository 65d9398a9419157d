"""Container images on the driver: pulling them, and the digest of their content."""

import os
import re
import stat
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_128

from teamster.model.errors import ConfigError
from teamster.software.cache import Say, finished, make_once
from teamster.software.containers import is_apptainer
from teamster.software.programs import output_of

_BUILD_RECORDS = (".singularity.d/labels.json", ".singularity.d/Singularity")
"""These say when and from where an image was made, which differs between two pulls of the same content."""
_SETTLED_NS = 2 * 10**9
_CHUNK = 2**20


class Images:
    """The images of one runtime. `variables` are those that it runs with."""

    def __init__(self, runtime: Sequence[str], variables: Mapping[str, str], cache: Path, say: Say) -> None:
        self._runtime, self._variables, self._cache, self._say = runtime, variables, cache, say

    def pulled(self, url: str) -> tuple[str, str] | None:
        """What to run and its digest, if the URL has been pulled."""
        if is_apptainer(self._runtime):
            folder = finished(self._link(url))
            return (str(folder / "image.sif"), (folder / "digest").read_text()) if folder else None
        try:
            image = self._run("", "image", "inspect", "--format", "{{.Id}}", url.removeprefix("docker://"))
        except ConfigError:
            return None
        return _with_digest(image)

    def pull(self, url: str) -> tuple[str, str]:
        """What to run, and its digest."""
        if found := self.pulled(url):
            return found
        failure = f"the image {url} cannot be pulled"
        if is_apptainer(self._runtime):
            make_once(self._link(url), lambda folder: self._pull_file(url, folder), f"the image {url}", self._say)
            answer = ""
        elif self._is_docker and (archive := archive_in(url)):  # `docker pull` knows only registries
            answer = self.from_path(Path(archive))
        else:
            self._say(f"pulling the image {url}")
            answer = self._run(failure, "pull", "--quiet", url.removeprefix("docker://"))
        return self.pulled(url) or _with_digest(answer)

    def from_path(self, path: Path) -> str:
        """What to run for an image file or folder. Podman and Docker have to load a file first."""
        if is_apptainer(self._runtime):
            return str(path)
        name = os.path.basename(self._runtime[0])
        if path.suffix in (".sif", ".simg") or (path.is_dir() and "podman" not in name):
            raise ConfigError(f"{name} cannot run {path}; install Apptainer, or give `container` a URL")
        if path.is_dir():
            return str(path)
        loaded = self._run(f"the image {path} cannot be loaded", "load", "--quiet", "--input", str(path)).split()[-1]
        return self._run(f"the image {path} is gone", "image", "inspect", "--format", "{{.Id}}", loaded).strip()

    def user_options(self) -> tuple[str, ...]:
        """For Docker, those with which a container has the user's rights, and its outputs belong to the user."""
        if not self._is_docker:
            return ()
        # Where `docker` stands for Podman, that says `rootless: true`.
        if re.search(r"^\s*rootless(: true)?$", self._run("docker does not answer", "info"), re.MULTILINE):
            return ("--user", "0:0")  # in rootless mode, root is the user, and any other id is not
        groups = [f"--group-add={group}" for group in sorted(set(os.getgroups()))]
        return ("--user", f"{os.getuid()}:{os.getgid()}", *groups)

    @property
    def _is_docker(self) -> bool:
        return os.path.basename(self._runtime[0]).startswith("docker")

    def _link(self, url: str) -> Path:
        name = f"{os.uname().machine} {url}"
        if archive := archive_in(url):  # unlike a registry, a file can be looked at each time
            name += image_digest(Path(archive), self._cache)
        return self._cache / "images" / xxh3_64_hexdigest(os.fsencode(name))

    def _pull_file(self, url: str, folder: Path) -> None:
        self._say(f"pulling the image {url}")
        folder.mkdir()
        image = folder / "image.sif"
        failure = f"the image {url} cannot be pulled"
        if url.startswith(("docker", "oci")):  # each conversion gives other bytes, so the files in it count
            with tempfile.TemporaryDirectory(prefix="teamster-", ignore_cleanup_errors=True) as temporary:
                unpacked = Path(temporary, "image")
                self._run(failure, "build", "--fix-perms", "--sandbox", str(unpacked), url)
                digest = _hash(unpacked, _entries(unpacked))
                self._run(failure, "build", str(image), str(unpacked))
        else:
            self._run(failure, "pull", str(image), url)
            digest = _hash(image, _entries(image))
        (folder / "digest").write_text(digest)

    def _run(self, failure: str, *arguments: str) -> str:
        return output_of([*self._runtime, *arguments], failure, self._variables)


def archive_in(url: str) -> str:
    """The file that a URL such as `docker-archive:image.tar` names, if it names one."""
    scheme, _, path = url.partition(":")
    return path if scheme.endswith("-archive") else ""


def _with_digest(answer: str) -> tuple[str, str]:
    image = answer.split()[-1].removeprefix("sha256:")
    return image, image


def image_digest(path: Path, cache: Path) -> str:
    """Of an image file or folder. It is read again only if something in it has a new size or time."""
    path = path.resolve()
    entries = _entries(path)
    stamps = [(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns, each.st_ino) for name, each in entries]
    known = cache / "digests" / xxh3_128(ascii((str(path), stamps)).encode()).hexdigest()
    with suppress(OSError):
        return os.readlink(known)
    # A second edit within one tick of the file system's clock would leave the same times.
    is_settled = all(time.time_ns() - status.st_ctime_ns > _SETTLED_NS for _, status in entries)
    digest = _hash(path, entries)
    if is_settled:
        with suppress(OSError):
            known.parent.mkdir(parents=True, exist_ok=True)
            known.symlink_to(digest)  # unlike a file, a link appears whole
    return digest


def _entries(image: Path) -> list[tuple[str, os.stat_result]]:
    """Links are not followed, since they lead to places inside the image."""
    if not image.is_dir():
        return [("", image.stat())]
    paths = [os.path.join(folder, name) for folder, folders, files in os.walk(image) for name in (*folders, *files)]
    names = sorted(os.path.relpath(path, image) for path in paths)
    return [(name, os.lstat(image / name)) for name in names if name not in _BUILD_RECORDS]


def _hash(image: Path, entries: list[tuple[str, os.stat_result]]) -> str:
    digest = xxh3_128()
    for name, status in entries:
        path = image / name
        if stat.S_ISLNK(status.st_mode):
            digest.update(ascii((name, os.readlink(path))).encode())
        elif not stat.S_ISREG(status.st_mode):
            digest.update(ascii((name,)).encode())
        else:
            is_program = bool(name and status.st_mode & stat.S_IXUSR)
            digest.update(ascii((name, is_program, status.st_size)).encode())
            # What this user cannot read in a folder, their task cannot read either.
            with suppress(*([PermissionError] if name else [])), path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    digest.update(chunk)
    return digest.hexdigest()
