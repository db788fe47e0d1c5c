"""Mounts a FUSE filesystem in which every name is a directory, so that a test can pause its server."""

import os
import struct
import subprocess
import sys

LOOKUP, FORGET, GETATTR, INIT, BATCH_FORGET = 1, 2, 3, 26, 42
ENOSYS = 38


def directory(node):
    return struct.pack("<6Q10I", node, 0, 0, 0, 0, 0, 0, 0, 0, 0o40755, 2, 0, 0, 0, 0, 0)


device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
subprocess.run(["mount", "-ic", "-t", "fuse", "-o", options, "stalling", sys.argv[1]], pass_fds=[device], check=True)
while True:
    _, operation, unique, node = struct.unpack_from("<IIQQ", os.read(device, 1 << 20))
    answers = {
        INIT: struct.pack("<4I2HI", 7, 22, 0, 0, 0, 0, 4096),
        LOOKUP: struct.pack("<4Q2I", 2, 0, 0, 0, 0, 0) + directory(2),
        GETATTR: struct.pack("<Q2I", 0, 0, 0) + directory(node),
    }
    if operation not in (FORGET, BATCH_FORGET):
        body = answers.get(operation, b"")
        os.write(device, struct.pack("<IiQ", 16 + len(body), 0 if body else -ENOSYS, unique) + body)
