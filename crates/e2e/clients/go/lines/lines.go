// Package lines is the line protocol of ../../README.md, for the drivers that are written in Go.
package lines

import (
	"bufio"
	"encoding/hex"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Client is a producer, a consumer or an admin client: what it does for each verb.
type Client map[string]func(arguments []string) ([]string, error)

// Properties are a client's settings, by name.
type Properties map[string]string

// Library makes clients. A consumer's partition is -1 if it subscribes.
type Library struct {
	Producer func(Properties) (Client, error)
	Consumer func(id, topic string, partition int32, properties Properties) (Client, error)
	Share    func(topic string, properties Properties) (Client, error)
	Admin    func(Properties) (Client, error)
}

// Record has the partition -1 if that is left to the producer. Headers alternate between names and values.
type Record struct {
	Partition   int32
	TimestampMs int64
	Key, Value  []byte
	Headers     [][]byte
}

// Serve carries out commands until standard input ends.
func Serve(library Library) {
	clients := map[string]Client{}
	commands := bufio.NewScanner(os.Stdin)
	commands.Buffer(nil, 64<<20)
	for commands.Scan() {
		fields := strings.Split(commands.Text(), "\t")
		verb, id, arguments := fields[0], fields[1], fields[2:]
		var answer []string
		var err error
		switch verb {
		case "producer":
			clients[id], err = library.Producer(properties(arguments))
		case "admin":
			clients[id], err = library.Admin(properties(arguments))
		case "subscribe":
			clients[id], err = library.Consumer(id, arguments[0], -1, properties(arguments[1:]))
		case "assign":
			clients[id], err = library.Consumer(id, arguments[0], int32(Number(arguments[1])), properties(arguments[2:]))
		case "share":
			clients[id], err = library.Share(arguments[0], properties(arguments[1:]))
		default:
			answer, err = clients[id][verb](arguments)
		}
		if err != nil {
			Emit("error", []error{err})
		} else {
			Emit("ok", answer)
		}
	}
}

// Emit writes one line, whole.
func Emit[T any](start string, fields []T) {
	for _, field := range fields {
		start += "\t" + strings.Join(strings.Fields(fmt.Sprint(field)), " ")
	}
	fmt.Println(start)
}

// EmitRecord reports a record that a consumer has received.
func EmitRecord(id string, offset int64, record Record) {
	Emit("record", []any{id, offset, record})
}

func (record Record) String() string {
	text := fmt.Sprintf("%d,%d", record.Partition, record.TimestampMs)
	for _, item := range append([][]byte{record.Key, record.Value}, record.Headers...) {
		if item == nil {
			text += ",-"
		} else {
			text += "," + hex.EncodeToString(item)
		}
	}
	return text
}

// ParseRecord reads one record of a send.
func ParseRecord(text string) Record {
	items := strings.Split(text, ",")
	data := make([][]byte, len(items)-2)
	for index, item := range items[2:] {
		if item != "-" {
			data[index] = must(hex.DecodeString(item))
		}
	}
	record := Record{-1, Number(items[1]), data[0], data[1], data[2:]}
	if items[0] != "-" {
		record.Partition = int32(Number(items[0]))
	}
	return record
}

// Number reads a number that the test wrote.
func Number(text string) int64 {
	return must(strconv.ParseInt(text, 10, 64))
}

func properties(pairs []string) Properties {
	found := Properties{}
	for _, pair := range pairs {
		name, value, _ := strings.Cut(pair, "=")
		found[name] = value
	}
	return found
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
