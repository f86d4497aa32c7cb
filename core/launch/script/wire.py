"""The packets between a script's process and whoever keeps its run.

Events cross as frames, which need NumPy. The script may set NumPy's variables before it imports it, so
all that can come earlier is a note, in JSON.
"""

import json
import struct
from typing import Any

_HEADER = struct.Struct("<?I")  # whether it is a note, and its length

Note = dict[str, Any]


def packed(packet: Note | bytes) -> bytes:
    body = packet if isinstance(packet, bytes) else json.dumps(packet).encode()
    return _HEADER.pack(body is not packet, len(body)) + body


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Note | bytes]:
        buffer, packets = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER.size:
            is_note, length = _HEADER.unpack_from(buffer)
            if len(buffer) < (end := _HEADER.size + length):
                break
            body = bytes(buffer[_HEADER.size : end])
            packets.append(json.loads(body) if is_note else body)
            del buffer[:end]
        return packets
