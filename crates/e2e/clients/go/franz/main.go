// Command franz drives franz-go.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/anabranch/clients/lines"
)

var ctx = context.Background()

func main() {
	lines.Serve(lines.Library{Producer: producer, Consumer: consumer, Share: share, Admin: admin})
}

// option gives the option for a property. Options are functions, so each property needs a line here.
func option(name, value string) kgo.Opt {
	duration := func() time.Duration { return time.Duration(lines.Number(value)) * time.Millisecond }
	switch name {
	case "bootstrap.servers":
		return kgo.SeedBrokers(strings.Split(value, ",")...)
	case "client.id":
		return kgo.ClientID(value)
	case "client.rack":
		return kgo.Rack(value)
	case "group.id":
		return kgo.ConsumerGroup(value)
	case "group.instance.id":
		return kgo.InstanceID(value)
	case "sasl.oauthbearer.token.endpoint.url":
		return kgo.SASL(tokensFrom(value))
	case "transactional.id":
		return kgo.TransactionalID(value)
	case "transaction.timeout.ms":
		return kgo.TransactionTimeout(duration())
	case "session.timeout.ms":
		return kgo.SessionTimeout(duration())
	case "heartbeat.interval.ms":
		return kgo.HeartbeatInterval(duration())
	case "auto.commit.interval.ms":
		return kgo.AutoCommitInterval(duration())
	case "fetch.max.wait.ms":
		return kgo.FetchMaxWait(duration())
	case "max.poll.records":
		return kgo.ShareMaxRecords(int32(lines.Number(value)))
	case "metadata.max.age.ms":
		return kgo.MetadataMaxAge(duration())
	}
	return map[string]kgo.Opt{
		"always.retry.eof=true":                            kgo.AlwaysRetryEOF(),
		"auto.offset.reset=earliest":                       kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		"auto.offset.reset=latest":                         kgo.ConsumeResetOffset(kgo.NewOffset().AtEnd()),
		"compression.type=gzip":                            kgo.ProducerBatchCompression(kgo.GzipCompression()),
		"compression.type=lz4":                             kgo.ProducerBatchCompression(kgo.Lz4Compression()),
		"compression.type=snappy":                          kgo.ProducerBatchCompression(kgo.SnappyCompression()),
		"compression.type=zstd":                            kgo.ProducerBatchCompression(kgo.ZstdCompression()),
		"enable.auto.commit=false":                         kgo.DisableAutoCommit(),
		"group.protocol=consumer":                          kgo.ServerSideBalancer(),
		"isolation.level=read_committed":                   kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		"isolation.level=read_uncommitted":                 kgo.FetchIsolationLevel(kgo.ReadUncommitted()),
		"partition.assignment.strategy=cooperative-sticky": kgo.Balancers(kgo.CooperativeStickyBalancer()),
		"partition.assignment.strategy=range":              kgo.Balancers(kgo.RangeBalancer()),
		"share.acquire.mode=record_limit":                  kgo.ShareMaxRecordsStrict(),
	}[name+"="+value]
}

func open(properties lines.Properties, options ...kgo.Opt) (*kgo.Client, error) {
	options, err := configure(properties, options...)
	if err != nil {
		return nil, err
	}
	return kgo.NewClient(options...)
}

func configure(properties lines.Properties, options ...kgo.Opt) ([]kgo.Opt, error) {
	logger := kgo.BasicLogger(os.Stderr, kgo.LogLevelInfo, nil)
	options = append(options, kgo.WithLogger(logger), kgo.MetadataMinAge(100*time.Millisecond))
	for name, value := range properties {
		found := option(name, value)
		if found == nil {
			return nil, fmt.Errorf("the driver has no option for %s=%s", name, value)
		}
		options = append(options, found)
	}
	return options, nil
}

// namedOrDefault leaves a record in the partition that it names, if any.
type namedOrDefault struct{ kgo.TopicPartitioner }

func (p namedOrDefault) ForTopic(topic string) kgo.TopicPartitioner {
	return namedOrDefault{kgo.StickyKeyPartitioner(nil).ForTopic(topic)}
}

func (p namedOrDefault) RequiresConsistency(*kgo.Record) bool { return true }

func (p namedOrDefault) Partition(record *kgo.Record, count int) int {
	if record.Partition >= 0 {
		return int(record.Partition)
	}
	return p.TopicPartitioner.Partition(record, count)
}

func send(client *kgo.Client) func([]string) ([]string, error) {
	return func(arguments []string) ([]string, error) {
		var records []*kgo.Record
		for _, text := range arguments[1:] {
			r := lines.ParseRecord(text)
			record := &kgo.Record{Topic: arguments[0], Partition: r.Partition, Key: r.Key, Value: r.Value}
			record.Timestamp = time.UnixMilli(r.TimestampMs)
			for i := 0; i < len(r.Headers); i += 2 {
				record.Headers = append(record.Headers, kgo.RecordHeader{Key: string(r.Headers[i]), Value: r.Headers[i+1]})
			}
			records = append(records, record)
		}
		return nil, client.ProduceSync(ctx, records...).FirstErr()
	}
}

func producer(properties lines.Properties) (lines.Client, error) {
	client, err := open(properties, kgo.RecordPartitioner(namedOrDefault{}))
	return lines.Client{
		"send":   send(client),
		"begin":  func([]string) ([]string, error) { return nil, client.BeginTransaction() },
		"commit": func([]string) ([]string, error) { return nil, client.EndTransaction(ctx, kgo.TryCommit) },
		"abort":  func([]string) ([]string, error) { return nil, client.EndTransaction(ctx, kgo.TryAbort) },
		"close":  func([]string) ([]string, error) { client.Close(); return nil, nil },
	}, err
}

func consumer(id, topic string, partition int32, properties lines.Properties) (lines.Client, error) {
	if properties["transactional.id"] != "" {
		return session(id, topic, properties)
	}
	report := func(event string) func(context.Context, *kgo.Client, map[string][]int32) {
		return func(_ context.Context, _ *kgo.Client, partitions map[string][]int32) {
			lines.Emit(event+"\t"+id, partitions[topic])
		}
	}
	// A hook for revokes takes the place of the commit that the client would make there.
	revoked := func(ctx context.Context, client *kgo.Client, partitions map[string][]int32) {
		if properties["enable.auto.commit"] != "false" {
			if err := client.CommitUncommittedOffsets(ctx); err != nil {
				fmt.Fprintln(os.Stderr, "cannot commit:", err)
			}
		}
		report("revoked")(ctx, client, partitions)
	}
	options := []kgo.Opt{kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {partition: kgo.NewOffset().AtStart()}})}
	if partition < 0 {
		options = []kgo.Opt{
			kgo.ConsumeTopics(topic),
			kgo.OnPartitionsAssigned(report("assigned")),
			kgo.OnPartitionsRevoked(revoked),
			kgo.OnPartitionsLost(report("revoked")),
		}
	}
	client, err := open(properties, options...)
	if err == nil {
		go poll(id, client)
	}
	return lines.Client{
		"commit": func([]string) ([]string, error) { return nil, client.CommitUncommittedOffsets(ctx) },
		"close":  func([]string) ([]string, error) { client.Close(); return nil, nil },
	}, err
}

func poll(id string, client *kgo.Client) {
	for fetches := client.PollFetches(ctx); !fetches.IsClientClosed(); fetches = client.PollFetches(ctx) {
		emit(id, fetches)
	}
}

func emit(id string, fetches kgo.Fetches) {
	fetches.EachError(func(_ string, _ int32, err error) { lines.Emit("failed", []any{id, err}) })
	fetches.EachRecord(func(r *kgo.Record) { lines.EmitRecord(id, r.Offset, asLine(r)) })
}

func asLine(r *kgo.Record) lines.Record {
	record := lines.Record{Partition: r.Partition, TimestampMs: r.Timestamp.UnixMilli(), Key: r.Key, Value: r.Value}
	for _, header := range r.Headers {
		record.Headers = append(record.Headers, []byte(header.Key), header.Value)
	}
	return record
}

func admin(properties lines.Properties) (lines.Client, error) {
	client, err := open(properties)
	admin := kadm.NewClient(client)
	return lines.Client{
		"create-topic": func(arguments []string) ([]string, error) {
			_, err := admin.CreateTopic(ctx, int32(lines.Number(arguments[1])), -1, nil, arguments[0])
			if errors.Is(err, kerr.TopicAlreadyExists) {
				return []string{"exists"}, nil
			}
			return []string{"created"}, err
		},
		"add-partitions": func(arguments []string) ([]string, error) {
			outcomes, err := admin.UpdatePartitions(ctx, int(lines.Number(arguments[1])), arguments[0])
			return nil, errors.Join(err, outcomes.Error())
		},
		"delete-topic": func(arguments []string) ([]string, error) {
			_, err := admin.DeleteTopic(ctx, arguments[0])
			return nil, err
		},
		"topics": func([]string) ([]string, error) {
			topics, err := admin.ListTopics(ctx)
			return topics.Names(), err
		},
		"groups": func([]string) ([]string, error) {
			groups, err := admin.ListGroups(ctx)
			return groups.Groups(), err
		},
		"offsets": func(arguments []string) (found []string, err error) {
			offsets, err := admin.FetchOffsets(ctx, arguments[0])
			offsets.Each(func(o kadm.OffsetResponse) { found = append(found, fmt.Sprintf("%d:%d", o.Partition, o.At)) })
			return found, err
		},
	}, err
}
