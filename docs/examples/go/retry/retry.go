// Package retry knows which failed calls are worth making again.
package retry

import (
	"log"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const pause = 500 * time.Millisecond

// Do calls until it succeeds, or fails in a way that a retry cannot help.
// The call stores its trailers through the pointer that it is given.
func Do(call func(trailer *metadata.MD) error) error {
	for {
		var trailer metadata.MD
		err := call(&trailer)
		if err == nil || !retriable(err, trailer) {
			return err
		}
		log.Printf("retrying: %s", status.Convert(err).Message())
		time.Sleep(pause)
	}
}

// The broker says so in a trailer. An error without one comes from the transport.
func retriable(err error, trailer metadata.MD) bool {
	if values := trailer.Get("anabranch-retriable"); len(values) > 0 {
		return values[0] == "true"
	}
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded
}
