// Consumer prints a topic's records as a member of a group, until SIGINT or SIGTERM.
//
// A record is acknowledged after it is handled, so none is skipped. After a failure some may come twice.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "example.com/anabranch/gen/anabranch/v1"
	"example.com/anabranch/retry"
)

func handle(record *pb.Record) {
	fmt.Printf("%d\t%d\t%s\n", record.Partition, record.Offset, record.Value)
}

func main() {
	broker := flag.String("broker", "localhost:9092", "any broker's address")
	topic := flag.String("topic", "orders", "the topic to read")
	group := flag.String("group", "billing", "the group to join")
	flag.Parse()

	conn, err := grpc.NewClient(*broker, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	stop, release := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer release()

	client := pb.NewRecordServiceClient(conn)
	start := &pb.ConsumeRequest_Start{
		Group:        *group,
		Subscription: &pb.Subscription{Topics: []string{*topic}},
		StartFrom:    pb.StartFrom_START_FROM_EARLIEST,
	}
	err = retry.Do(func(trailer *metadata.MD) error { return consume(stop, client, start, trailer) })
	if err != nil {
		log.Fatal(err)
	}
}

// consume makes one call, which lasts until stop is done or there is an error.
func consume(
	stop context.Context, client pb.RecordServiceClient, start *pb.ConsumeRequest_Start, trailer *metadata.MD,
) error {
	if stop.Err() != nil {
		return nil
	}
	// The call does not run under stop: cancelling it could lose the last acks.
	stream, err := client.Consume(context.Background(), grpc.Trailer(trailer))
	if err != nil {
		return err
	}
	// A failed Send ends the stream, and Recv then says why.
	_ = stream.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Start_{Start: start}})

	// Closing our side has the broker commit our acks, leave the group and end the call.
	// The lock keeps that from coming between a record and its ack.
	var sending sync.Mutex
	forget := context.AfterFunc(stop, func() {
		sending.Lock()
		defer sending.Unlock()
		_ = stream.CloseSend()
	})
	defer forget()

	for {
		response, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		for _, record := range response.Records {
			sending.Lock()
			if stop.Err() == nil {
				handle(record)
				ack := &pb.ConsumeRequest_Ack{Topic: record.Topic, Partition: record.Partition, Offset: record.Offset}
				_ = stream.Send(&pb.ConsumeRequest{Request: &pb.ConsumeRequest_Ack_{Ack: ack}})
			}
			sending.Unlock()
		}
	}
}
