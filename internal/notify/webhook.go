package notify

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/preheat/preheat/internal/httpclient"
)

const requestTimeout = 10 * time.Second

// webhook posts to a secret URL, so its errors contain no part of the URL or of a response.
type webhook struct {
	url    string
	client *http.Client
}

func newWebhook(url string) *webhook {
	return &webhook{url, &http.Client{
		Transport: httpclient.NewTransport(1), Timeout: requestTimeout,
		// A redirect would turn the POST into a GET, whose success would hide that the message was lost.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// responseError is a response whose status is not 2xx.
type responseError struct {
	statusCode int
	retryAfter time.Duration
}

func (e responseError) Error() string {
	return "post to notify.url: the receiver responded with " + httpclient.FormatStatus(e.statusCode)
}

// isRejection reports whether a retry of the same request is unlikely to succeed.
func (e responseError) isRejection() bool {
	return e.statusCode >= 300 && e.statusCode < 500 && e.statusCode != http.StatusRequestTimeout && e.statusCode != http.StatusTooManyRequests
}

func (w *webhook) postNotification(ctx context.Context, n notification) error {
	body, err := json.Marshal(buildMessage(n))
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url, bytes.NewReader(body))
	if err != nil {
		return errors.New("post to notify.url: the URL is invalid")
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", httpclient.UserAgent)
	response, err := w.client.Do(request)
	if err != nil {
		return fmt.Errorf("post to notify.url: %s", httpclient.DescribeError(err))
	}
	defer response.Body.Close()
	if response.StatusCode/100 != 2 {
		return responseError{response.StatusCode, httpclient.ParseRetryAfter(response.Header, time.Now())}
	}
	return nil
}
