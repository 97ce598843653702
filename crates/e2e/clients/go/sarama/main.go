// Command sarama drives sarama.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"example.com/anabranch/clients/lines"
)

func main() {
	sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
	lines.Serve(lines.Library{Producer: producer, Consumer: consumer, Admin: admin})
}

// set applies a property. A name that is not listed is a field of the configuration, with its value in JSON, as
// in Net={"SASL": {"Enable": true}}.
func set(config *sarama.Config, name, value string) (err error) {
	duration := func() time.Duration { return time.Duration(lines.Number(value)) * time.Millisecond }
	group := &config.Consumer.Group
	switch name {
	case "bootstrap.servers", "group.id":
	case "version":
		config.Version, err = sarama.ParseKafkaVersion(value)
	case "client.id":
		config.ClientID = value
	case "client.rack":
		config.RackID = value
	case "compression.type":
		err = config.Producer.Compression.UnmarshalText([]byte(value))
	case "group.instance.id":
		group.InstanceId = value
	case "session.timeout.ms":
		group.Session.Timeout = duration()
	case "heartbeat.interval.ms":
		group.Heartbeat.Interval = duration()
	case "partition.assignment.strategy":
		group.Rebalance.GroupStrategies = map[string][]sarama.BalanceStrategy{
			"range":              {sarama.NewBalanceStrategyRange()},
			"cooperative-sticky": {sarama.NewBalanceStrategyCooperativeSticky()},
		}[value]
	case "auto.offset.reset":
		config.Consumer.Offsets.Initial = map[string]int64{"earliest": sarama.OffsetOldest, "latest": sarama.OffsetNewest}[value]
	case "enable.auto.commit":
		config.Consumer.Offsets.AutoCommit.Enable = value == "true"
	case "auto.commit.interval.ms":
		config.Consumer.Offsets.AutoCommit.Interval = duration()
	case "fetch.max.wait.ms":
		config.Consumer.MaxWaitTime = duration()
	case "metadata.max.age.ms":
		config.Metadata.RefreshFrequency = duration()
	default:
		decoder := json.NewDecoder(strings.NewReader(fmt.Sprintf("{%q: %s}", name, value)))
		decoder.DisallowUnknownFields()
		err = decoder.Decode(config)
	}
	return err
}

func open(properties lines.Properties) (sarama.Client, error) {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true
	config.Producer.Partitioner = func(topic string) sarama.Partitioner {
		return namedOrDefault{sarama.NewHashPartitioner(topic)}
	}
	for name, value := range properties {
		if err := set(config, name, value); err != nil {
			return nil, err
		}
	}
	return sarama.NewClient(strings.Split(properties["bootstrap.servers"], ","), config)
}

// namedOrDefault leaves a record in the partition that it names, if any.
type namedOrDefault struct{ sarama.Partitioner }

func (p namedOrDefault) Partition(message *sarama.ProducerMessage, count int32) (int32, error) {
	if message.Partition >= 0 {
		return message.Partition, nil
	}
	return p.Partitioner.Partition(message, count)
}

func producer(properties lines.Properties) (lines.Client, error) {
	client, err := open(properties)
	if err != nil {
		return nil, err
	}
	producer, err := sarama.NewSyncProducerFromClient(client)
	encoder := func(data []byte) sarama.Encoder {
		if data == nil {
			return nil
		}
		return sarama.ByteEncoder(data)
	}
	return lines.Client{
		"send": func(arguments []string) ([]string, error) {
			var messages []*sarama.ProducerMessage
			for _, text := range arguments[1:] {
				r := lines.ParseRecord(text)
				message := &sarama.ProducerMessage{Topic: arguments[0], Partition: r.Partition, Key: encoder(r.Key), Value: encoder(r.Value)}
				message.Timestamp = time.UnixMilli(r.TimestampMs)
				for i := 0; i < len(r.Headers); i += 2 {
					message.Headers = append(message.Headers, sarama.RecordHeader{Key: r.Headers[i], Value: r.Headers[i+1]})
				}
				messages = append(messages, message)
			}
			return nil, producer.SendMessages(messages)
		},
		"close": func([]string) ([]string, error) { return nil, errors.Join(producer.Close(), client.Close()) },
	}, err
}

// member handles the sessions of one member of a group.
type member struct {
	id      string
	session atomic.Pointer[sarama.ConsumerGroupSession]
}

func (m *member) Setup(session sarama.ConsumerGroupSession) error {
	m.session.Store(&session)
	return nil
}

func (m *member) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (m *member) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	lines.Emit("assigned", []any{m.id, claim.Partition()})
	for message := range claim.Messages() {
		session.MarkMessage(message, "")
		report(m.id, message)
	}
	lines.Emit("revoked", []any{m.id, claim.Partition()})
	return nil
}

func report(id string, m *sarama.ConsumerMessage) {
	record := lines.Record{Partition: m.Partition, TimestampMs: m.Timestamp.UnixMilli(), Key: m.Key, Value: m.Value}
	for _, header := range m.Headers {
		record.Headers = append(record.Headers, header.Key, header.Value)
	}
	lines.EmitRecord(id, m.Offset, record)
}

func consumer(id, topic string, partition int32, properties lines.Properties) (lines.Client, error) {
	client, err := open(properties)
	if err != nil {
		return nil, err
	}
	if partition >= 0 {
		return assigned(client, id, topic, partition)
	}
	group, err := sarama.NewConsumerGroupFromClient(properties["group.id"], client)
	if err != nil {
		return nil, err
	}
	handler := &member{id: id}
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		for ctx.Err() == nil {
			if err := group.Consume(ctx, []string{topic}, handler); err != nil && ctx.Err() == nil {
				lines.Emit("failed", []any{id, err})
			}
		}
	}()
	return lines.Client{
		"commit": func([]string) ([]string, error) { (*handler.session.Load()).Commit(); return nil, nil },
		"close": func([]string) ([]string, error) {
			stop()
			<-stopped
			return nil, errors.Join(group.Close(), client.Close())
		},
	}, nil
}

func assigned(client sarama.Client, id, topic string, partition int32) (lines.Client, error) {
	consumer, err := sarama.NewConsumerFromClient(client)
	if err != nil {
		return nil, err
	}
	source, err := consumer.ConsumePartition(topic, partition, client.Config().Consumer.Offsets.Initial)
	if err != nil {
		return nil, err
	}
	go func() {
		for message := range source.Messages() {
			report(id, message)
		}
	}()
	return lines.Client{
		"close": func([]string) ([]string, error) { return nil, errors.Join(source.Close(), client.Close()) },
	}, nil
}

func admin(properties lines.Properties) (lines.Client, error) {
	client, err := open(properties)
	if err != nil {
		return nil, err
	}
	admin, err := sarama.NewClusterAdminFromClient(client)
	return lines.Client{
		"create-topic": func(arguments []string) ([]string, error) {
			detail := &sarama.TopicDetail{NumPartitions: int32(lines.Number(arguments[1])), ReplicationFactor: 1}
			err := admin.CreateTopic(arguments[0], detail, false)
			if errors.Is(err, sarama.ErrTopicAlreadyExists) {
				return []string{"exists"}, nil
			}
			return []string{"created"}, err
		},
		"add-partitions": func(arguments []string) ([]string, error) {
			return nil, admin.CreatePartitions(arguments[0], int32(lines.Number(arguments[1])), nil, false)
		},
		"delete-topic": func(arguments []string) ([]string, error) { return nil, admin.DeleteTopic(arguments[0]) },
		"topics": func([]string) ([]string, error) {
			topics, err := admin.ListTopics()
			return slices.Collect(maps.Keys(topics)), err
		},
		"groups": func([]string) ([]string, error) {
			groups, err := admin.ListConsumerGroups()
			return slices.Collect(maps.Keys(groups)), err
		},
		"offsets": func(arguments []string) (found []string, err error) {
			response, err := admin.ListConsumerGroupOffsets(arguments[0], nil)
			if err != nil {
				return nil, err
			}
			for _, partitions := range response.Blocks {
				for partition, block := range partitions {
					found = append(found, fmt.Sprintf("%d:%d", partition, block.Offset))
				}
			}
			return found, nil
		},
	}, err
}
