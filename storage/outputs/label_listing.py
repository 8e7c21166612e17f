"""Keeps the list in an OME-Zarr image's `labels` group true: a job's labels are in it while they are complete.

Jobs that write into one image share no lock, so one may undo another's edit of the list. Each therefore looks at the
labels of all jobs, and does so again after each write, until it finds nothing to change. Other entries are left alone.
"""

import contextlib
import threading

from tilewright.core.errors import RefusedError
from tilewright.storage.arrays.documents import dump_json, group_attributes, group_format, is_inner_path, read_document
from tilewright.storage.checkpoint.marks import is_marked_complete, listed_arrays, read_record
from tilewright.storage.conventions.images.label_image import LABEL_IMAGE, LABELS, read_label_names
from tilewright.storage.outputs import consolidated
from tilewright.storage.stores.staging import Staging
from tilewright.storage.stores.store import Store

_MAX_ATTEMPTS = 50
_EDIT_LOCK = threading.Lock()


def update(staging: Staging, *, withdraw: bool = False) -> None:
    """Brings the list up to date, with its consolidated copies. `staging` is that of a label image or of its array.

    With `withdraw`, that label image is taken out whatever its state, since it is about to change.
    """
    own = _label_image_at(staging.store)
    if own is None:  # It has been moved out of its image.
        return
    labels, name = own.split()
    withdrawn = name if withdraw else None
    with _EDIT_LOCK:
        for _ in range(_MAX_ATTEMPTS):
            changed = _update_list(staging, labels, withdrawn)
            if not consolidated.mirror(staging, labels, without=withdrawn) and not changed:
                return


def _label_image_at(store: Store) -> Store | None:
    """The member of an image's `labels` group that a store is, or lies in."""
    while (parent := store.split()[0]) != store:
        image, name = parent.split()
        if name == LABELS and {"multiscales", "ome"} & set(group_attributes(image, optional=True) or ()):
            return store
        if listed_arrays(store):  # This is the job's own group.
            break
        store = parent
    return None


def _update_list(staging: Staging, labels: Store, withdrawn: str | None) -> bool:
    """Writes the group if it is absent or its list is wrong. Returns whether it was."""
    zarr_format = group_format(labels.split()[0])
    states = {name: _is_complete(labels.child(name)) for name in sorted(filter(is_inner_path, labels.names()))}
    if withdrawn:
        states[withdrawn] = False
    document, listed = read_label_names(labels, zarr_format)
    names = [name for name in listed if states.get(name) is not False]
    names += [name for name, is_complete in states.items() if is_complete and name not in names]

    if zarr_format == 2:
        files = {
            ".zattrs": document | {LABELS: names},
            ".zgroup": read_document(labels, ".zgroup") or {"zarr_format": 2},
        }
    else:
        attributes = document.get("attributes") or {}
        attributes = attributes | {"ome": {"version": "0.5", **attributes.get("ome", {}), LABELS: names}}
        if LABELS in attributes:
            attributes[LABELS] = names
        files = {"zarr.json": document | {"zarr_format": 3, "node_type": "group", "attributes": attributes}}
    outdated = {key: content for key, content in files.items() if content != read_document(labels, key)}
    for key, content in outdated.items():
        staging.put(f"{labels.path_from(staging.store)}/{key}", dump_json(content))
    return bool(outdated)


def _is_complete(member: Store) -> bool | None:
    """Whether the job that writes these labels has completed them. None if they are not known to be a job's."""
    with contextlib.suppress(RefusedError):
        if arrays := listed_arrays(member):
            record = read_record(array := member.child(arrays[0]))
            if record and LABEL_IMAGE in record.identity:
                return is_marked_complete(array, record)
    return None
