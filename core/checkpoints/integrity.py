"""Find damage in a saved file. `torch.save` writes a zip archive's checksums; `torch.load` ignores them."""

import io
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

_CHUNK = 1 << 22


def check_archive(file: Path | BinaryIO) -> None:
    """Raises if a record differs from its checksum."""
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            if record.CRC:  # 0 after torch.serialization.set_crc32_options(False)
                with archive.open(record) as stream:
                    while stream.read(_CHUNK):
                        pass


def check_shards(folder: Path) -> None:
    """A shard file is a row of archives, and the folder's metadata says where each lies."""
    from torch.distributed.checkpoint import FileSystemReader

    metadata: Any = FileSystemReader(folder).read_metadata()
    for place in metadata.storage_data.values():
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            check_archive(io.BytesIO(file.read(place.length)))
