"""The members of an OME-TIFF or a Micro-Manager stack: the other files in which its planes may lie."""

import glob
import os
from typing import Any, NamedTuple
from xml.etree import ElementTree

from tilewright.core.errors import RefusedError
from tilewright.storage.stores.folder import FolderStore
from tilewright.storage.stores.store import Version

_MICRO_MANAGER_MARK = "_MMStack"  # In a file's name, it follows the part that all the files of a stack share.


class Member(NamedTuple):
    """What a file says of another."""

    path: str  # As it is named, which may be a link.
    uuid: str | None = None
    page_count: int = 1  # The least that it must have.


def list_members(file: Any) -> dict[str, Member]:
    """The members of an open TIFF file by their real paths, whether or not they exist. It opens none of them."""
    members = _ome_members(file) if file.is_ome else {}
    if file.is_mmstack and _MICRO_MANAGER_MARK in file.filename:
        prefix = os.path.join(file.filehandle.dirname, file.filename.partition(_MICRO_MANAGER_MARK)[0])
        for path in sorted(glob.glob(f"{glob.escape(prefix)}{_MICRO_MANAGER_MARK}*.tif")):
            members.setdefault(os.path.realpath(path), Member(path))
    members.pop(file.filehandle.path, None)
    return members


def _ome_members(file: Any) -> dict[str, Member]:
    """The files that the OME-XML names. Refuses two with one UUID, since tifffile would read one for the other."""
    try:
        root = ElementTree.fromstring(file.ome_metadata)
    except ElementTree.ParseError:  # tifffile reports it, if it needs the XML.
        return {}
    members: dict[str, Member] = {}  # By name.
    names: dict[str | None, str] = {}  # By UUID.
    for data in root.iterfind("{*}Image/{*}Pixels/{*}TiffData"):
        uuid = data.find("{*}UUID")
        if uuid is None or not (name := uuid.get("FileName")):
            continue
        if names.setdefault(uuid.text, name) != name and not file.is_mmstack:
            raise RefusedError(
                f"{file.filehandle.path} gives {names[uuid.text]} and {name} the same UUID, so their planes cannot be "
                "told apart. Correct its OME-XML, or if each file holds one slice, give their folder."
            )
        if uuid.text is not None and uuid.text == root.get("UUID"):  # The file itself, which may have been renamed.
            continue
        page_count = int(data.get("IFD", 0)) + int(data.get("PlaneCount", data.get("NumPlanes", 1)))
        if name not in members or members[name].page_count < page_count:
            members[name] = Member(os.path.join(file.filehandle.dirname, name), uuid.text, page_count)
    return {os.path.realpath(member.path): member for member in members.values()}


def require_own_names(file: Any, members: dict[str, Member], opened: dict[str, Any]) -> None:
    """Refuses a member that has the UUID of another file of the image, as after a mix-up of their names.

    `opened` has the tifffile objects of the members in use, by path.
    """
    paths = {member.uuid: path for path, member in members.items()} | {_uuid_of(file): file.filehandle.path}
    for path, member_file in opened.items():
        uuid = _uuid_of(member_file)
        if uuid is not None and uuid != members[path].uuid and uuid in paths:
            raise RefusedError(f"{path} has the UUID that belongs to {paths[uuid]}. Give each file its own name back.")


def _uuid_of(file: Any) -> str | None:
    """The UUID that a file gives itself. Its XML may describe the whole image, so only the start is parsed."""
    parser: Any = ElementTree.XMLPullParser(["start"])
    try:
        parser.feed(file.pages.first.description[:4096])
        return next((element.get("UUID") for _, element in parser.read_events()), None)
    except ElementTree.ParseError:
        return None


def member_version(path: str) -> Version:
    """A member's present version, or ABSENT."""
    folder, name = os.path.split(path)
    return FolderStore(folder).version(name)
