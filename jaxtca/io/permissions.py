"""File permissions: who can read an input, and how to keep an output from everyone else."""

import logging
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("jaxtca")


@dataclass(frozen=True)
class PermissionScope:
    """The users besides the owner who have a permission: everyone, one group, or nobody."""

    everyone: bool
    group_id: int | None = None

    def includes_scope(self, other: "PermissionScope") -> bool:
        """Return whether every user in `other` is also in this scope."""
        return self.everyone or other in (OWNER_ONLY, self)

    def __and__(self, other: "PermissionScope") -> "PermissionScope":
        if self.includes_scope(other):
            return other
        return self if other.includes_scope(self) else OWNER_ONLY


EVERYONE = PermissionScope(everyone=True)
OWNER_ONLY = PermissionScope(everyone=False)


@dataclass(frozen=True)
class ReadAccess:
    """Who can read a file, and who can traverse the directories above it."""

    readers: PermissionScope
    traversers: PermissionScope


def get_read_access(path: Path) -> ReadAccess:
    """Return who can read the file at the resolved `path`, or all files of that directory."""
    readers = _get_permission_scope(path, stat.S_IRGRP, stat.S_IROTH)
    if path.is_dir():
        for file in path.rglob("*"):
            readers &= _get_permission_scope(file, stat.S_IRGRP, stat.S_IROTH)
    return ReadAccess(readers, _get_traversers(path.parent))


def restrict_permissions(output: Path, destination: Path, inputs: Iterable[ReadAccess]) -> None:
    """Remove the permissions on `output` of all users who cannot read one of the `inputs`.

    Args:
        output: A file or directory at a temporary path.
        destination: The directory into which it is about to move.
        inputs: The access to each file that it was computed from.
    """
    traversers = _get_traversers(destination)
    allowed = EVERYONE
    for access in inputs:
        allowed &= access.readers
        if not access.traversers.includes_scope(traversers):
            allowed &= access.traversers
    if allowed.everyone:
        return
    for path in (*output.rglob("*"), output):
        status = path.stat()
        removed_bits = stat.S_IRWXO | (0 if status.st_gid == allowed.group_id else stat.S_IRWXG)
        try:
            path.chmod(stat.S_IMODE(status.st_mode) & ~removed_bits)
        except PermissionError:
            # For example, a Windows share gives all its files the same permissions.
            logger.warning(
                f"The file system of {destination} does not support chmod, so the output may be "
                "readable by users who cannot read its inputs."
            )
            return


def _get_traversers(directory: Path) -> PermissionScope:
    scope = EVERYONE
    for ancestor in (directory, *directory.parents):
        scope &= _get_permission_scope(ancestor, stat.S_IXGRP, stat.S_IXOTH)
    return scope


def _get_permission_scope(path: Path, group_bit: int, others_bit: int) -> PermissionScope:
    status = path.stat()
    if not status.st_mode & group_bit:
        return OWNER_ONLY
    if status.st_mode & others_bit:
        return EVERYONE
    # With an access control list, the group bits are a mask and not the group's permissions.
    if _has_access_control_list(path):
        return OWNER_ONLY
    return PermissionScope(everyone=False, group_id=status.st_gid)


def _has_access_control_list(path: Path) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except (AttributeError, OSError):  # not Linux, or a file system without extended attributes
        return False
