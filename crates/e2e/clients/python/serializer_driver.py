"""Drives Confluent's Python serializers with the serializers' protocol of ../README.md."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

Json = dict[str, Any]

SETTINGS: dict[str, Json] = {
    "register": {},
    "look-up": {"auto.register.schemas": False},
    "latest": {"auto.register.schemas": False, "use.latest.version": True},
    "header": {"schema.id.serializer": header_schema_id_serializer},
}


def message_class(request: Json) -> Any:
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(Path(request["descriptors"]).read_bytes()).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(request["message"]))


def write(registry: SchemaRegistryClient, request: Json) -> Json:
    settings = SETTINGS[request["mode"]]
    references = [SchemaReference(**reference) for reference in request["references"]]
    schema = Schema(Path(request["file"]).read_text(), request["format"], references)
    headers: list[tuple[str, Any]] = []
    context = SerializationContext(request["topic"], MessageField.VALUE, headers)
    value = request["value"]
    if request["format"] == "AVRO":
        written = AvroSerializer(registry, schema, conf=settings)(value, context)
    elif request["format"] == "JSON":
        written = JSONSerializer(schema, registry, conf=settings)(value, context)
    else:
        message = json_format.ParseDict(value, message_class(request)())
        written = ProtobufSerializer(type(message), registry, settings)(message, context)
    assert written is not None
    return {"bytes": written.hex(), "headers": {name: data.hex() for name, data in headers}}


def read(registry: SchemaRegistryClient, request: Json) -> Json:
    headers: list[tuple[str, Any]] = [
        (name, bytes.fromhex(data)) for name, data in request["headers"].items()
    ]
    context = SerializationContext(request["topic"], MessageField.VALUE, headers)
    written = bytes.fromhex(request["bytes"])
    if request["format"] == "AVRO":
        return {"value": AvroDeserializer(registry)(written, context)}
    if request["format"] == "JSON":
        return {"value": JSONDeserializer(None, schema_registry_client=registry)(written, context)}
    message: Any = ProtobufDeserializer(message_class(request), {}, registry)(written, context)
    return {"value": json_format.MessageToDict(message)}


def carry_out(request: Json) -> Json:
    settings = {"url": request["registry"]}
    if "login" in request:
        settings["basic.auth.user.info"] = request["login"]
    with SchemaRegistryClient(settings) as registry:
        return {"write": write, "read": read}[request["verb"]](registry, request)


for line in sys.stdin:
    try:
        answer = carry_out(json.loads(line))
    except Exception as error:
        traceback.print_exc()
        answer = {"error": str(error)}
    print(json.dumps(answer), flush=True)
