// Producer writes each line of standard input to one partition, once and in order.
//
// Every request carries a sequence, so the broker knows a retry from a new record. To spread records over
// partitions by key, set Key and leave out Partition and Sequence; a retry may then duplicate.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "example.com/anabranch/gen/anabranch/v1"
	"example.com/anabranch/retry"
)

const (
	timeout      = 30 * time.Second
	maxLineBytes = 1 << 20
)

func main() {
	broker := flag.String("broker", "localhost:9092", "any broker's address")
	topic := flag.String("topic", "orders", "the topic to write to")
	partition := flag.Int("partition", 0, "the partition to write to")
	flag.Parse()

	conn, err := grpc.NewClient(*broker, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	if err := produce(conn, *topic, int32(*partition)); err != nil {
		log.Fatal(err)
	}
}

func produce(conn *grpc.ClientConn, topic string, partition int32) error {
	batches, records := pb.NewBatchServiceClient(conn), pb.NewRecordServiceClient(conn)
	producer, err := call(batches.InitProducer, &pb.InitProducerRequest{})
	if err != nil {
		return err
	}

	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, maxLineBytes)
	for written := 0; lines.Scan(); written++ {
		response, err := call(records.Produce, &pb.ProduceRequest{
			Topic:     topic,
			Partition: &partition,
			// For throughput, send many records in a request, and count them all in written.
			Records: []*pb.NewRecord{{Value: lines.Bytes()}},
			Sequence: &pb.ProducerSequence{
				ProducerId:    producer.ProducerId,
				ProducerEpoch: producer.ProducerEpoch,
				FirstSequence: int32(written & math.MaxInt32),
			},
		})
		if err != nil {
			return err
		}
		fmt.Println("stored at offset", response.Positions[0].Offset)
	}
	return lines.Err()
}

// call makes a unary call, with retries and a deadline for each attempt.
func call[Request, Response any](
	method func(context.Context, Request, ...grpc.CallOption) (Response, error), request Request,
) (response Response, err error) {
	err = retry.Do(func(trailer *metadata.MD) error {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		response, err = method(ctx, request, grpc.Trailer(trailer))
		return err
	})
	return response, err
}
