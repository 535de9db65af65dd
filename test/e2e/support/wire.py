"""Speaks to a test's own daemons as a member does. A message is a dict by field number; see
proto/wire.proto."""

import json
import os
import struct

import zmq

PREFIX = b"MN\x01\x00"
REFUSAL, REQUEST, RESPONSE = 1, 30, 31
SUBMIT, STOP, LIST_NODES, ON_BEHALF_OF = 2, 4, 7, 15
READ_MANIFEST, READ_PLANE, END_READING = 31, 32, 33
MANIFEST, PLANE = 20, 21


def _varint(number):
    rest = number >> 7
    return bytes([number & 127 | 128]) + _varint(rest) if rest else bytes([number])


def encode(message):
    packed = b""
    for number, values in message.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                packed += _varint(number << 3) + _varint(value)
            elif isinstance(value, float):
                packed += _varint(number << 3 | 5) + struct.pack("<f", value)
            else:
                body = encode(value) if isinstance(value, dict) else os.fsencode(value)
                packed += _varint(number << 3 | 2) + _varint(len(body)) + body
    return packed


def decode(packed):
    """One level, and the last of each repeated field."""
    stream, message = iter(packed), {}

    def varint(byte):
        return byte if byte < 128 else byte & 127 | varint(next(stream)) << 7

    for byte in stream:
        number, kind = divmod(varint(byte), 8)
        size = {1: 8, 5: 4}.get(kind) or varint(next(stream))
        message[number] = size if kind == 0 else bytes(next(stream) for _ in range(size))
    return message


class Peer:
    """Dials the scheduler, or the server at `address`. `changes` replace fields of the file."""

    def __init__(self, cluster_file, address=None, mechanism=None, routing_id=None, **changes):
        keys = json.loads(cluster_file.read_text())
        listeners_key = keys["scheduler_public_key"]
        if address:
            listeners_key = keys.get("server_public_key", keys["public_key"])
        keys |= changes
        self.socket = socket = zmq.Context.instance().socket(zmq.DEALER)
        socket.linger = 0
        socket.ipv6 = (address or keys["scheduler"]).startswith("[")
        socket.routing_id = routing_id or b"\x80" + os.urandom(7)
        mechanism = mechanism or ("plain" if address and "tensor_token" in keys else "curve")
        if mechanism == "plain":
            socket.plain_username = (f"job-{keys['job']}" if keys.get("job") else "member").encode()
            socket.plain_password = keys["tensor_token"].encode()
        elif mechanism == "curve":
            socket.curve_serverkey = listeners_key.encode()
            socket.curve_publickey = keys["public_key"].encode()
            socket.curve_secretkey = keys["secret_key"].encode()
        self.monitor = socket.get_monitor_socket()
        socket.connect(f"tcp://{address or keys['scheduler']}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close()

    def exchange(self, *frames):
        self.socket.send_multipart(frames)
        assert self.socket.poll(120_000), "no answer"
        header = self.socket.recv_multipart()[0]
        assert header.startswith(PREFIX)
        return decode(header[len(PREFIX) :])

    def refusal(self, *frames):
        return decode(self.exchange(*frames)[REFUSAL])[1].decode()

    def request(self, body):
        serial = int.from_bytes(os.urandom(6))
        return decode(self.exchange(PREFIX + encode({REQUEST: {1: serial, **body}}))[RESPONSE])

    def events_until(self, last):
        """The connection's events, up to one in the mask `last`."""
        events = []
        while not (events and events[-1] & last):
            assert self.monitor.poll(120_000), events
            events.append(int.from_bytes(self.monitor.recv_multipart()[0][:2], "little"))
        return events
