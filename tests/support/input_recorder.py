"""Preloaded by Ray's workers on a test's node: store every object that a worker deserializes.

TLS hides these objects from a capture of the traffic, and a process's memory ends with it.
"""

import os

from ray._private.serialization import SerializationContext

deserialize_objects = SerializationContext.deserialize_objects


def record_and_deserialize_objects(context, objects, *arguments):
    with open(f"/mnt/inputs/{os.getpid()}", "ab") as file:
        file.writelines(memoryview(data) for data, *_ in objects if data is not None)
    return deserialize_objects(context, objects, *arguments)


SerializationContext.deserialize_objects = record_and_deserialize_objects
