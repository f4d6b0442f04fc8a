"""torch.save and torch.load, with the errors and the checks that they leave out."""

import zipfile
import zlib
from typing import IO, Any

import torch


class _Sink:
    """Holds back what a write raises, which torch.save would turn into a RuntimeError."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.checksum = 0
        self.failure: BaseException | None = None

    def write(self, data: bytes) -> None:
        try:
            if self.failure is None:
                self.file.write(data)
                self.checksum = zlib.crc32(data, self.checksum)
        except BaseException as error:
            self.failure = error

    def flush(self) -> None:
        """The file's owner flushes it."""


def dump(value: object, file: IO[bytes]) -> int:
    """Appends a torch.save archive to the file, and returns the CRC-32 of its bytes."""
    sink: Any = _Sink(file)
    torch.save(value, sink)
    if sink.failure is not None:
        raise sink.failure
    return int(sink.checksum)


def verify(file: IO[bytes]) -> None:
    """Raises if an archive does not match its own checksums, which torch.load never reads."""
    with zipfile.ZipFile(file) as archive:
        # torch.load leaves a tensor uninitialised if its record has the attribute of a folder.
        if archive.testzip() or any(record.external_attr for record in archive.infolist()):
            raise zipfile.BadZipFile("a record does not match its checksum")
    file.seek(0)
