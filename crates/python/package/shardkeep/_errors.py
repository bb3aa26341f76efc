"""Errors, by what the caller can do about them."""

import errno


class Error(Exception):
    """What went wrong, and where. All ranks of a collective call get the same one."""


class InvalidError(Error, ValueError):
    """The call is wrong: a bad layout, a value that cannot be stored, or ranks that disagree."""


class MismatchError(Error):
    """The state does not fit what it is to be filled from."""


class CorruptError(Error):
    """The checkpoint is damaged. Use another."""


class NotFoundError(Error, FileNotFoundError):
    """There is no checkpoint at the path."""


class StorageError(Error, OSError):
    """The system refused, for the reason in `errno`. Once that is mended, call again."""

    def __str__(self) -> str:
        return str(self.args[0])


class CommunicationError(Error):
    """A rank left, was interrupted, or stayed silent past the timeout."""


class SupersededError(Error):
    """Another job has taken over the folder."""


class UnsupportedError(Error):
    """A later release wrote the checkpoint."""


class DeviceError(Error):
    """A GPU, its driver or NCCL is missing, has failed, or did not finish in time."""


_CLASSES: dict[str, type[Error]] = {
    "Invalid": InvalidError,
    "Mismatch": MismatchError,
    "Corrupt": CorruptError,
    "NotFound": NotFoundError,
    "Storage": StorageError,
    "Communication": CommunicationError,
    "Superseded": SupersededError,
    "Unsupported": UnsupportedError,
    "Device": DeviceError,
}
_REASONS = {
    "StorageFull": errno.ENOSPC,
    "QuotaExceeded": errno.EDQUOT,
    "PermissionDenied": errno.EACCES,
    "ReadOnlyFilesystem": errno.EROFS,
    "OutOfMemory": errno.ENOMEM,
    "TimedOut": errno.ETIMEDOUT,
    "StaleNetworkFileHandle": errno.ESTALE,
    "InvalidInput": errno.EINVAL,
    "Unsupported": errno.ENOTSUP,
}


def make(kind: str, message: str, reason: str | None) -> Error:
    """The exception for an error of the core's."""
    error = _CLASSES.get(kind, Error)(message)
    if isinstance(error, StorageError):
        error.errno = _REASONS.get(reason or "", errno.EIO)
    return error


def for_other_ranks(raised: BaseException) -> tuple[str, str, BaseException]:
    """What the other ranks hear of an exception, its kind and message, and what it began with."""
    message = str(raised) if isinstance(raised, Error) else f"{type(raised).__name__}: {raised}"
    kinds = (kind for kind in ("Mismatch", "Device") if isinstance(raised, _CLASSES[kind]))
    origin = raised.__cause__ if isinstance(raised, Error) else None
    return next(kinds, "Invalid"), message, origin or raised
