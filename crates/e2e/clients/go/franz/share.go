package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/anabranch/clients/lines"
)

const pollTimeout = 100 * time.Millisecond

var ackStatuses = map[string]kgo.AckStatus{
	"accept":  kgo.AckAccept,
	"release": kgo.AckRelease,
	"reject":  kgo.AckReject,
	"renew":   kgo.AckRenew,
}

// shareMember is a member of a share group.
type shareMember struct {
	client *kgo.Client
	held   map[string]*kgo.Record

	mutex sync.Mutex
	// refusals are the errors of the acknowledgements since the last command.
	refusals error
}

func share(topic string, properties lines.Properties) (lines.Client, error) {
	member := &shareMember{held: map[string]*kgo.Record{}}
	group := kgo.ShareGroup(properties["group.id"])
	delete(properties, "group.id")
	var err error
	member.client, err = open(properties, group, kgo.ConsumeTopics(topic), kgo.ShareAckCallback(member.answered))
	return lines.Client{
		"poll":        member.poll,
		"acknowledge": member.acknowledge,
		"close":       func([]string) ([]string, error) { member.client.Close(); return nil, nil },
	}, err
}

func (m *shareMember) answered(_ *kgo.Client, results kgo.ShareAckResults) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.refusals = errors.Join(m.refusals, results.Error())
}

func (m *shareMember) poll([]string) (deliveries []string, err error) {
	limited, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	fetches := m.client.PollFetches(limited)
	fetches.EachRecord(func(r *kgo.Record) {
		m.held[fmt.Sprintf("%d:%d", r.Partition, r.Offset)] = r
		deliveries = append(deliveries, fmt.Sprintf("%d,%d,%s", r.Offset, r.DeliveryCount(), asLine(r)))
	})
	if err := fetches.Err(); !errors.Is(err, context.DeadlineExceeded) {
		return deliveries, err
	}
	return deliveries, nil
}

func (m *shareMember) acknowledge(acknowledgements []string) ([]string, error) {
	for _, acknowledgement := range acknowledgements {
		place, kind, _ := strings.Cut(acknowledgement, "=")
		m.held[place].Ack(ackStatuses[kind])
	}
	err := m.client.FlushAcks(ctx)
	m.mutex.Lock()
	defer m.mutex.Unlock()
	err = errors.Join(err, m.refusals)
	m.refusals = nil
	return nil, err
}
