// Drives franz-go's client of the registry with the serializers' protocol of ../../README.md.
//
// That client frames a payload, and leaves the encoding to a library of the program's choice.
package main

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"os"
	"strings"

	"github.com/twmb/avro"
	"github.com/twmb/franz-go/pkg/sr"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
)

type request struct {
	Verb, Registry, Login, Topic, File, Descriptors, Message, Mode, Bytes string

	Format     sr.SchemaType
	References []sr.SchemaReference
	Value      json.RawMessage
}

type answer map[string]any

var ctx = context.Background()

func main() {
	requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var next request
		if requests.Decode(&next) != nil {
			return
		}
		check(answers.Encode(carryOut(next)))
	}
}

// An error panics, and becomes the answer in carryOut.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func carryOut(r request) (result answer) {
	defer func() {
		if failure := recover(); failure != nil {
			result = answer{"error": failure.(error).Error()}
		}
	}()
	options := []sr.ClientOpt{sr.URLs(r.Registry)}
	if user, password, found := strings.Cut(r.Login, ":"); found {
		options = append(options, sr.BasicAuth(user, password))
	}
	client := must(sr.NewClient(options...))
	if r.Verb == "write" {
		written := must(serde(client, findID(client, r), r).Encode(&r.Value))
		return answer{"bytes": hex.EncodeToString(written), "headers": answer{}}
	}
	written := must(hex.DecodeString(r.Bytes))
	id, _, err := new(sr.ConfluentHeader).DecodeID(written)
	check(err)
	var value json.RawMessage
	check(serde(client, id, r).Decode(written, &value))
	return answer{"value": value}
}

func findID(client *sr.Client, r request) int {
	subject := r.Topic + "-value"
	schema := sr.Schema{Schema: string(must(os.ReadFile(r.File))), Type: r.Format, References: r.References}
	switch r.Mode {
	case "latest":
		return must(client.SchemaByVersion(ctx, subject, -1)).ID
	case "look-up":
		return must(client.LookupSchema(ctx, subject, schema)).ID
	default:
		return must(client.CreateSchema(ctx, subject, schema)).ID
	}
}

// serde converts between a *json.RawMessage and the schema with this id.
func serde(client *sr.Client, id int, r request) *sr.Serde {
	encode := func(text []byte) []byte { return text }
	decode := encode
	var index []int
	switch schema := must(client.SchemaByID(ctx, id)); schema.Type {
	case sr.TypeAvro:
		parsed := parseAvro(client, new(avro.SchemaCache), schema)
		encode = func(text []byte) []byte {
			var value any
			check(parsed.DecodeJSON(text, &value))
			return must(parsed.Encode(value))
		}
		decode = func(payload []byte) []byte {
			var value any
			must(parsed.Decode(payload, &value))
			return must(json.Marshal(value))
		}
	case sr.TypeProtobuf:
		message := dynamicpb.NewMessage(generatedCode(r))
		index = indexOf(message.Descriptor())
		encode = func(text []byte) []byte {
			check(protojson.Unmarshal(text, message))
			return must(proto.Marshal(message))
		}
		decode = func(payload []byte) []byte {
			check(proto.Unmarshal(payload, message))
			return must(protojson.Marshal(message))
		}
	}
	serde := sr.NewSerde()
	serde.Register(id, new(json.RawMessage), sr.Index(index...),
		sr.EncodeFn(func(value any) ([]byte, error) { return encode(*value.(*json.RawMessage)), nil }),
		sr.DecodeFn(func(payload []byte, value any) error {
			*value.(*json.RawMessage) = decode(payload)
			return nil
		}))
	return serde
}

func parseAvro(client *sr.Client, names *avro.SchemaCache, schema sr.Schema) *avro.Schema {
	for _, reference := range schema.References {
		parseAvro(client, names, must(client.SchemaByVersion(ctx, reference.Subject, reference.Version)).Schema)
	}
	return must(names.Parse(schema.Schema))
}

func generatedCode(r request) protoreflect.MessageDescriptor {
	var set descriptorpb.FileDescriptorSet
	check(proto.Unmarshal(must(os.ReadFile(r.Descriptors)), &set))
	found := must(must(protodesc.NewFiles(&set)).FindDescriptorByName(protoreflect.FullName(r.Message)))
	return found.(protoreflect.MessageDescriptor)
}

func indexOf(descriptor protoreflect.Descriptor) []int {
	if descriptor.Parent() == nil {
		return nil
	}
	return append(indexOf(descriptor.Parent()), descriptor.Index())
}
