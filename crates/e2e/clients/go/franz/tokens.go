package main

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"

	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
)

// tokensFrom fetches a token for each login, which franz-go leaves to the application. The client's id and secret are
// the endpoint's user and password.
func tokensFrom(endpoint string) sasl.Mechanism {
	return oauth.Oauth(func(context.Context) (oauth.Auth, error) {
		response, err := http.PostForm(endpoint, url.Values{"grant_type": {"client_credentials"}})
		if err != nil {
			return oauth.Auth{}, err
		}
		defer response.Body.Close()
		var grant struct {
			AccessToken string `json:"access_token"`
		}
		err = json.NewDecoder(response.Body).Decode(&grant)
		return oauth.Auth{Token: grant.AccessToken}, err
	})
}
