"""What a connection has found out about its server. Workers inherit it, so they need not find it out again."""

from dataclasses import dataclass


@dataclass
class Traits:
    """The ways in which servers differ. None means that it is not known yet."""

    region: str | None = None  # An S3 bucket's region, if the settings name another.
    bare_etags: bool | None = None  # Whether `If-Match` must have no quotes, as on Ceph and DigitalOcean Spaces.
    keeps_folders: bool | None = None  # Whether a folder outlives its objects, as in Azure's hierarchical namespace.
    served_path: str | None = None  # A file that a web server has given, to compare its other answers with.
    answers_head: bool | None = None  # Whether a web server answers HEAD for a file that it has.
