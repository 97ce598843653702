package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"example.com/anabranch/clients/lines"
)

// session is a member of a group that is also a transactional producer, which is franz-go's only way to commit
// offsets in a transaction.
func session(id, topic string, properties lines.Properties) (lines.Client, error) {
	options, err := configure(properties, kgo.ConsumeTopics(topic), kgo.RecordPartitioner(namedOrDefault{}))
	if err != nil {
		return nil, err
	}
	session, err := kgo.NewGroupTransactSession(options...)
	if err != nil {
		return nil, err
	}
	// A session must not poll while a transaction begins or ends.
	var turn sync.Mutex
	go func() {
		for {
			turn.Lock()
			brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			if fetches := session.PollFetches(brief); !errors.Is(fetches.Err0(), context.DeadlineExceeded) {
				emit(id, fetches)
			}
			cancel()
			turn.Unlock()
		}
	}()
	end := func(try kgo.TransactionEndTry) func([]string) ([]string, error) {
		return func([]string) ([]string, error) {
			turn.Lock()
			defer turn.Unlock()
			committed, err := session.End(ctx, try)
			if err == nil && committed != bool(try) {
				err = errors.New("the session aborted instead")
			}
			return nil, err
		}
	}
	return lines.Client{
		"send": send(session.Client()),
		"begin": func([]string) ([]string, error) {
			turn.Lock()
			defer turn.Unlock()
			return nil, session.Begin()
		},
		// It adds them itself, as it commits.
		"add-offsets": func([]string) ([]string, error) { return nil, nil },
		"commit":      end(kgo.TryCommit),
		"abort":       end(kgo.TryAbort),
	}, nil
}
