"""Compiles each ../schemas/NAME.proto to OUT/NAME.proto.pb, which stands in for a program's generated code.

Usage: compile_protos.py OUT PROTOC...
"""

import subprocess
import sys
from pathlib import Path

from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf import descriptor_pb2, timestamp_pb2
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorSet
from google.type import date_pb2

SCHEMAS = Path(__file__).parent.parent / "schemas"


def drop_json_names(message: DescriptorProto) -> None:
    """protoc writes them in a descriptor set, but not in generated code."""
    for field in message.field:
        field.ClearField("json_name")
    for nested in message.nested_type:
        drop_json_names(nested)


def main(out: Path, protoc: list[str]) -> None:
    known = FileDescriptorSet()
    for module in (descriptor_pb2, timestamp_pb2, date_pb2, meta_pb2, decimal_pb2):
        known.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
    imports = out / "imports.pb"
    imports.write_bytes(known.SerializeToString())
    for source in SCHEMAS.glob("*.proto"):
        compiled = out / f"{source.name}.pb"
        flags = [f"-I{SCHEMAS}", f"--descriptor_set_in={imports}", "--include_imports", f"-o{compiled}"]
        subprocess.run([*protoc, *flags, source.name], check=True)
        files = FileDescriptorSet.FromString(compiled.read_bytes())
        for file in files.file:
            for message in file.message_type:
                drop_json_names(message)
        compiled.write_bytes(files.SerializeToString())


main(Path(sys.argv[1]), sys.argv[2:])
