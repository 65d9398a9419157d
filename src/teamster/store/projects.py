"""Which store belongs to which project, where several projects have one `directory`.

The first project has `store/`, and each further one `projects/NAME/store/`. A store outside a project's own
`.teamster/` names its project in `projects.json`. Release 0.1.0 wrote no such file and gave all projects one store.
Their manifests tell who they are, and they go on sharing it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from xxhash import xxh32_hexdigest

from teamster.journal.folder import cannot_read, write_atomically
from teamster.model.config import DEFAULT_DIRECTORY, DEFAULT_PIPELINE, Config, load_config
from teamster.model.errors import ConfigError
from teamster.store.index import Store, manifest_roots
from teamster.store.layout import Layout, is_same_folder, names_in
from teamster.store.records import StoreError


class StoreOwner(msgspec.Struct):
    """A project that uses a store. STORED SPELLINGS: the fields are written to `projects.json`."""

    root: str
    """Its folder, relative to the store, so that the two can move together."""
    absolute: str = ""
    """The same folder, in case the store moves alone."""
    inode: int = 0
    """That of the folder, which stays the same when it is renamed."""


def layout_for(config: Config) -> Layout:
    """The store of the project in `config.base`. It may not exist yet."""
    layout, owner = _find(config)
    return replace(layout, root=config.base) if owner else layout


def layout_to_read(config: Config) -> Layout | None:
    """For a reader in `config.base`: its own store, or else the only one in its `directory`."""
    if (own := layout_for(config)).check_format():
        return own
    stores = [layout for layout in _stores_in(config.directory) if _owners_of(layout)]
    if len(stores) != 1:
        return None
    folders = [folder for owner in _owners_of(stores[0]) for folder in _folders_of(owner, stores[0])]
    if (config.base / DEFAULT_PIPELINE).exists() and any((folder / DEFAULT_PIPELINE).exists() for folder in folders):
        return None  # this is a project of its own, which has not run yet
    return stores[0]


def has_other_projects(layout: Layout) -> bool:
    """Whether any has run with the same `directory`."""
    return bool(layout.shared_as) or any(other.path != layout.path for other in _stores_in(layout.directory))


@contextmanager
def leased_store(config: Config) -> Iterator[Store]:
    """Open the project's store for writing, and record that it is this project's."""
    layout = layout_for(config)
    with Store.leased(layout) as store:
        if not _has_own_directory(config):
            _register(config, layout)
        yield store


def _register(config: Config, layout: Layout) -> None:
    found, old = _find(config)
    if found != layout:
        raise StoreError(f"another project has just taken the store in {layout.path}. Run again")
    root = os.fsdecode(layout.shared_as) or os.path.relpath(config.base, layout.path)
    owners = [owner for owner in _owners_of(layout) if owner != old] if layout.shared_as else []
    owners.append(StoreOwner(root, os.path.abspath(config.base), config.base.stat().st_ino))
    if owners != _listed_owners(layout):
        with suppress(OSError):  # `clean` must work on a full disk, and the manifests name the project too
            write_atomically(layout.owners, msgspec.json.encode(owners))


def _is_default(config: Config) -> bool:
    return config.directory == config.base / DEFAULT_DIRECTORY


def _has_own_directory(config: Config) -> bool:
    """A `.teamster` that is a link is shared with every copy of the project."""
    return _is_default(config) and not config.directory.is_symlink()


def _find(config: Config) -> tuple[Layout, StoreOwner | None]:
    """The store, and the entry that it has for the project."""
    first = Layout.under(config.directory)
    if _has_own_directory(config):
        return first, None
    stores: dict[Layout, list[StoreOwner]] = {}
    for layout in _stores_in(config.directory):
        with suppress(StoreError):  # it may be another user's; if it is chosen, opening it says that it is closed
            stores[layout] = _owners_of(layout)
    for is_this_project in (_is_in_place, _was_moved):
        for layout, owners in stores.items():
            for owner in owners:
                if is_this_project(owner, layout, config):
                    others = [other for other in owners if other != owner and _still_uses(other, layout)]
                    return replace(layout, shared_as=os.fsencode(owner.root) if others else b""), owner
    if not stores.get(first):
        return first, None
    folder = os.path.abspath(config.base)
    name = f"{os.path.basename(folder)[:100]}-{xxh32_hexdigest(os.fsencode(folder))}"
    while stores.get(layout := Layout.of_further_project(config.directory, name)):
        name += "+"  # that store went with the project that used to be in this folder
    return layout, None


def _is_in_place(owner: StoreOwner, layout: Layout, config: Config) -> bool:
    return any(is_same_folder(folder, config.base) for folder in _folders_of(owner, layout))


def _was_moved(owner: StoreOwner, layout: Layout, config: Config) -> bool:
    if _still_uses(owner, layout):
        return False
    if not owner.absolute:  # the release recorded nothing more to go by
        return True
    if is_same_folder(layout.folder_at(owner.root), config.base):  # it has moved with its link to the store
        return True
    return owner.inode == config.base.stat().st_ino or Path(owner.absolute).name == config.base.name


def _still_uses(owner: StoreOwner, layout: Layout) -> bool:
    """When in doubt, it does."""
    for folder in _folders_of(owner, layout):
        try:
            names = os.listdir(folder)
            config = load_config(folder)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ConfigError):
            return True
        is_project = not _is_default(config) or any(name.endswith((".py", ".ipynb")) for name in names)
        if is_project and is_same_folder(config.directory, layout.directory):
            return True
    return False


def _folders_of(owner: StoreOwner, layout: Layout) -> list[Path]:
    relative = layout.folder_at(owner.root)
    if not owner.absolute:
        return [relative]
    # Back through a link, the relative path leads to whichever copy of the project is asking.
    crosses_link = not is_same_folder(relative, layout.path / owner.root)
    return [Path(owner.absolute)] if crosses_link else [relative, Path(owner.absolute)]


def _stores_in(directory: Path) -> list[Layout]:
    further = [Layout.of_further_project(directory, name) for name in sorted(names_in(directory / "projects"))]
    return [layout for layout in (Layout.under(directory), *further) if os.path.isdir(layout.path)]


def _owners_of(layout: Layout) -> list[StoreOwner]:
    return _listed_owners(layout) or [StoreOwner(os.fsdecode(root)) for root in manifest_roots(layout)]


def _listed_owners(layout: Layout) -> list[StoreOwner]:
    try:
        return msgspec.json.decode(layout.owners.read_bytes(), type=list[StoreOwner])
    except (FileNotFoundError, msgspec.DecodeError):
        return []
    except OSError as error:
        raise StoreError(cannot_read(layout.owners, error)) from None
